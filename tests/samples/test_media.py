"""Images and sound."""

import json
import wave

import numpy as np
import pytest

from graphs import tensor
from ortkit.errors import InputError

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
