"""Images and sound."""

import json
import tracemalloc
import wave

import numpy as np
import pytest

from graphs import tensor
from ortkit.errors import InputError
from ortkit.samples import InputFlags

PIXELS = tensor("pixel_values", ["batch", 3, "height", "width"])
WAVEFORM = tensor("input_values", ["batch", "samples"])


@pytest.fixture
def picture(tmp_path):
    """Saves one that is 12 wide and 8 high, red on the left and blue on the right."""
    images = pytest.importorskip("PIL.Image")

    def save(name, mode="RGB", **options):
        pixels = np.zeros((8, 12, 3), np.uint8)
        pixels[:, :6, 0] = pixels[:, 6:, 2] = 255
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        images.fromarray(pixels).convert(mode).save(tmp_path / name, **options)

    return save


def configure(tmp_path, **settings):
    (tmp_path / "model").mkdir(exist_ok=True)
    (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(settings))


def only(samples):
    [sample] = samples
    return next(iter(sample.feeds.values()))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_the_default_for_images_is_stated(read, picture, mode):
    picture("a.PNG", mode)
    samples = read("a.PNG", None, PIXELS)
    assert only(samples).shape == (1, 3, 8, 12)
    assert only(samples)[0, :, 0, 0] == pytest.approx([2.2489, -2.0357, -1.8044], abs=1e-4)
    assert "by default" in samples.description
    assert "mean (0.485, 0.456, 0.406)" in samples.description


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"size": {"height": 4, "width": 6}}, (4, 6)),
        ({"size": 4}, (4, 4)),
        ({"size": {"shortest_edge": 4}}, (4, 6)),
        ({"size": 6, "crop_size": 4}, (4, 4)),
        ({"size": {"shortest_edge": 6}, "crop_pct": 0.75}, (6, 6)),
    ],
)
def test_images_are_prepared_as_the_models_config_says(read, picture, tmp_path, settings, shape):
    picture("a.png")
    configure(tmp_path, image_mean=[0.5] * 3, image_std=[0.5] * 3, **settings)
    pixels = only(read("a.png", None, PIXELS))
    assert pixels.shape == (1, 3, *shape)
    assert pixels[0, :, 0, 0].tolist() == [1, -1, -1]


HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


# The shapes and values are those that transformers 4.57 gives.
@pytest.mark.parametrize(
    ("family", "settings", "shape", "corners"),
    [
        (
            "DPT",
            {"size": 21, "keep_aspect_ratio": True, "ensure_multiple_of": 7},
            (14, 21),
            (1, -1),
        ),
        (
            "Sam",
            {"size": {"longest_edge": 7}, "pad_size": {"height": 9, "width": 9}},
            (9, 9),
            (1, 0),
        ),
        ("EfficientNet", {"size": 4, "include_top": True}, (4, 4), (2, -2)),
        (
            "Detr",
            {"size": {"shortest_edge": 9, "longest_edge": 10}, "do_pad": True},
            (7, 10),
            (1, -1),
        ),
        ("MobileViT", {"size": {"shortest_edge": 4}}, (4, 6), (0, 1)),
    ],
)
def test_settings_that_change_pixels_are_applied(
    read, picture, tmp_path, family, settings, shape, corners
):
    picture("a.png")
    configure(tmp_path, image_processor_type=f"{family}ImageProcessor", **HALVES, **settings)
    red = only(read("a.png", None, PIXELS))[0, 0]
    assert red.shape == shape
    assert (red[0, 0], red[-1, -1]) == pytest.approx(corners, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"size_divisor": 32}, "size_divisor"),
        ({"do_sharpen": True}, "do_sharpen"),
        ({"size": {"max_height": 4, "max_width": 4}}, "max_height"),
        ({"image_processor_type": "Owlv2ImageProcessor", "do_pad": True}, "do_pad"),
        ({"image_processor_type": "YolosImageProcessorFast"}, "Yolos"),
        ({"do_normalize": True}, "image_mean"),
    ],
)
def test_any_other_setting_is_refused_by_name(read, picture, tmp_path, settings, named):
    picture("a.png")
    configure(tmp_path, **settings)
    with pytest.raises(InputError, match=f"{named}.*cannot apply"):
        read("a.png", None, PIXELS)


def test_padding_is_masked(read, picture, tmp_path):
    picture("a.png")
    configure(tmp_path, pad_size={"height": 16, "width": 16})
    [sample] = read("a.png", None, PIXELS, tensor("pixel_mask", ["batch", 4, 4], np.int64))
    assert sample.feeds["pixel_mask"][0].tolist() == [[1, 1, 1, 0]] * 2 + [[0] * 4] * 2


def test_the_processor_file_of_transformers_5_comes_first(read, picture, tmp_path):
    picture("a.png")
    pytest.importorskip("soxr")
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", np.zeros(1600), 16000)
    configure(tmp_path, size=2)
    file = tmp_path / "model/processor_config.json"
    file.write_text('{"processor_class": "CLIPProcessor"}')
    assert only(read("a.png", None, PIXELS)).shape == (1, 3, 2, 2)
    file.write_text(
        '{"image_processor": {"size": 5}, "feature_extractor": {"sampling_rate": 8000}}'
    )
    assert only(read("a.png", None, PIXELS)).shape == (1, 3, 5, 5)
    assert only(read("a.wav", None, WAVEFORM)).shape == (1, 800)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [("a.png", "u2", 65535), ("a.pgm", "u2", 65535), ("a.tif", "i4", 65535), ("a.tif", "f4", 1)],
)
def test_a_deep_image_keeps_its_shades(read, tmp_path, name, dtype, white):
    ramp = (np.arange(4096).reshape(64, 64) / 65535 * white + 0.1 * (white > 1)).astype(dtype)
    pytest.importorskip("PIL.Image").fromarray(ramp).save(tmp_path / name)
    pixels = only(read(name, None, tensor("pixel_values", ["batch", 1, 64, 64])))
    np.testing.assert_allclose(pixels[0, 0], ramp / white, rtol=1e-5)
    assert len(np.unique(only(read(name, None, PIXELS))[0, 2])) == 4096
    with pytest.raises(InputError, match="only 17 shades"):
        read(name, None, tensor("image", [1, 64, 64, 1], np.uint8))


def test_a_deep_image_that_would_lose_its_shades_is_refused(read, tmp_path):
    images = pytest.importorskip("PIL.Image")
    images.fromarray(np.array([[-5, 900]], "f")).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="from -5 to 900"):
        read("a.tif", None, PIXELS)
    with pytest.raises(InputError, match="only 17 shades"):
        read("a.ppm", b"P6 1 1 65535\n" + b"\x10\x00" * 3, PIXELS)


def test_a_thin_image_costs_only_what_the_model_reads(read, tmp_path):
    images = pytest.importorskip("PIL.Image")
    strip = np.zeros((50_000, 1), np.uint8)
    strip[24_990:25_010] = 255
    images.fromarray(strip).save(tmp_path / "a.png")
    configure(tmp_path, size={"shortest_edge": 224}, crop_size=224)
    np.testing.assert_allclose(only(read("a.png", None, PIXELS)), np.ones((1, 3, 224, 224)))
    configure(tmp_path, size={"shortest_edge": 224})
    with pytest.raises(InputError, match="at 224x11200000, which is over the limit"):
        read("a.png", None, PIXELS)
    with pytest.raises(InputError, match="it is 12000x12000, and the limits are"):
        read("a.pgm", b"P5 12000 12000 255\n", PIXELS)


def test_long_sound_is_read_only_as_far_as_the_model_listens(read, tmp_path):
    pytest.importorskip("soxr")
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", np.full(720_000, 0.5), 100)
    with pytest.raises(InputError, match="it lasts 120 minutes"):
        read("a.wav", None, WAVEFORM)
    tracemalloc.start()
    sound = only(read("a.wav", None, tensor("input_values", ["batch", 16000])))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sound[0, -1] == pytest.approx(0.5, abs=0.01)
    assert peak < 20 << 20  # all of it would take 440 MiB


def test_a_model_with_state_hears_each_recording_whole_in_chunks(read, tmp_path):
    ramp = np.arange(1200) / 2048
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", ramp, 16000)
    samples = list(read("a.wav", None, WAVEFORM, tensor("state", [2, "batch", 8])))
    assert [each.label for each in samples] == [f"a.wav at 0.0{n} s" for n in (0, 3, 6)]
    heard = np.concatenate([each.feeds["input_values"][0] for each in samples])
    np.testing.assert_array_equal(heard, np.pad(ramp, (0, 3 * 512 - 1200)))


@pytest.mark.parametrize(
    ("length", "flags"),
    [
        ("samples", InputFlags(dims=["samples=600"])),
        (None, InputFlags(shapes=["input_values=1x600"])),
        (600, InputFlags()),
    ],
)
def test_a_flag_or_the_model_sets_the_length_of_a_chunk(read, tmp_path, length, flags):
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", np.zeros(1200), 16000)
    inputs = tensor("input_values", ["batch", length]), tensor("state", [2, "batch", 8])
    samples = read("a.wav", None, *inputs, flags=flags)
    assert [each.feeds["input_values"].shape for each in samples] == [(1, 600)] * 2


def test_sound_is_padded_as_the_extractor_says(read, tmp_path):
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", [0.5, 0.5], 16000)
    configure(tmp_path, padding_side="left", padding_value=-1)
    inputs = tensor("input_values", ["n", 3]), tensor("attention_mask", ["n", 3], np.int64)
    [sample] = read("a.wav", None, *inputs)
    assert sample.feeds["input_values"].tolist() == [[-1, 0.5, 0.5]]
    assert sample.feeds["attention_mask"].tolist() == [[0, 1, 1]]
    configure(tmp_path, preemphasis=0.97)
    with pytest.raises(InputError, match="'preemphasis', which ortkit cannot apply"):
        read("a.wav", None, WAVEFORM)


def test_images_take_the_models_layout_size_and_type(read, picture):
    picture("a.png")
    pixels = only(read("a.png", None, tensor("image", [1, 6, 6, 3], np.uint8)))
    assert pixels[0, 0, [0, -1]].tolist() == [[255, 0, 0], [0, 0, 255]]
    assert only(read("a.png", None, tensor("x", [1, 1, 28, 28]))).shape == (1, 1, 28, 28)


def test_a_folder_of_images_is_read_with_its_subfolders(read, picture, tmp_path):
    turned = pytest.importorskip("PIL.Image").Exif()
    turned[274] = 6
    picture("photos/cats/10.jpg", exif=turned)
    picture("photos/cats/9.png")
    for name in ("._9.png", "notes.txt", "z.png"):
        (tmp_path / "photos" / name).write_text("not an image")
    samples = iter(read("photos", None, PIXELS))
    for label, shape in (("cats/9.png", (8, 12)), ("cats/10.jpg", (12, 8))):
        sample = next(samples)
        assert (sample.label, sample.feeds["pixel_values"].shape[2:]) == (label, shape)
    with pytest.raises(InputError, match=r"z\.png: it cannot be read as an image"):
        next(samples)


def test_an_image_for_a_model_of_something_else_is_refused(read, picture):
    picture("a.png")
    with pytest.raises(InputError, match="it holds images, and the model takes 'input_values'"):
        read("a.png", None, WAVEFORM)


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (44100, 2)])
def test_sound_becomes_mono_at_the_models_rate(read, tmp_path, rate, channels):
    pytest.importorskip("soundfile")
    pytest.importorskip("soxr")

    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)

    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.repeat(tone(rate) * 32768, channels).astype("<i2").tobytes())
    sound = only(read("a.wav", None, WAVEFORM))
    np.testing.assert_allclose(sound[0, 100:-100], tone(16000)[100:-100], atol=1e-3)
    configure(tmp_path, sampling_rate=8000, do_normalize=True)
    sound = only(read("a.wav", None, WAVEFORM))
    assert (sound.shape, sound.std()) == ((1, 800), pytest.approx(1, abs=1e-3))


def test_whisper_gets_its_log_mel_features(read, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    soundfile.write(tmp_path / "a.wav", 0.5 * np.sin(np.pi * 0.055 * np.arange(1600)), 16000)
    features = tensor("input_features", ["batch", "feature_size", "frames"])
    with pytest.raises(InputError, match="not a waveform"):
        read("a.wav", None, features)
    configure(tmp_path, feature_extractor_type="WhisperFeatureExtractor")
    bands = only(read("a.wav", None, features))
    assert bands.shape == (1, 80, 3000)
    # From WhisperFeatureExtractor in transformers 4.57, for this tone of 440 Hz.
    assert bands[0, [0, 11, 40], 5] == pytest.approx([-0.5618, 1.4382, -0.5618], abs=1e-4)
