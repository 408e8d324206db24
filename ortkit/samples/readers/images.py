"""Images: a sample for each file, prepared as the model's processor says or by a default."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortkit.analysis.dims import Dim, Kind
from ortkit.analysis.roles import Role
from ortkit.analysis.signature import Input
from ortkit.memory.dtypes import Array
from ortkit.samples.readers.base import Reading, SampleConsumer, Values, as_request, library
from ortkit.samples.readers.processor import find_processor
from ortkit.samples.readers.recipe import IMAGENET, Recipe, Size, read_recipe

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
)
MOST_PIXELS_STORED, LONGEST_SIDE = 128_000_000, 100_000

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WHITE_16 = 65535
_FEWEST_SHADES = 64
_AS_ARRAYS = "Scale it as the model expects, and give it as an .npz file"


def read_images(paths: Sequence[Path], folder: Path, target: SampleConsumer) -> Reading:
    each = target.image_input
    layout = each and _layout(each)
    if not (each and layout):
        raise ValueError(f"it holds images, and the model takes {target.describe_inputs()}")
    channel_axis, channels, fixed = layout
    processor = find_processor(target, "image_processor", "feature_extractor")
    recipe = read_recipe(processor) if processor.settings else _default(channels)
    if fixed != (recipe.pad or recipe.crop or recipe.size) or (fixed and recipe.keeps_aspect):
        recipe.fit, recipe.pad = fixed, None if fixed else recipe.pad
    if not (is_float := each.port.category == "float"):  # the model does its own arithmetic
        recipe.scale, recipe.offset, recipe.mean = 1, 0, None
    elif max(np.size(recipe.mean), np.size(recipe.std)) not in (1, channels):
        raise processor.refusal(f"has an 'image_mean' that does not fit {channels} channels")

    def load(path: Path) -> Values:
        image, white = _open(path, _MODES[channels])
        shades = np.atleast_3d(np.asarray(recipe.resized(image)))
        if image.mode == "F":
            keeps_depth = not is_float and white > 1 and each.port.dtype.itemsize > 1
            grey = shades.clip(0, white) / white * (white if keeps_depth else 255)
            shades = np.repeat(grey, channels, -1)
            shades[..., 3:] = 255  # opaque
            if not is_float:
                shades = shades.round()
                _check_shades(shades.max(), f"the model's {each.port.dtype}")
        pixels = recipe.padded(recipe.pixels(shades) if is_float else shades)
        pixels = pixels[..., ::-1] if recipe.is_bgr else pixels
        item = pixels[..., 0] if channel_axis is None else np.moveaxis(pixels, -1, channel_axis)
        return {each.name: as_request(item, each), **_masks(target, recipe, shades)}

    source = f"as {processor.file} says"
    if not processor.settings:
        source = f"by default, as the model has no {processor.file}"
    colours = "grey" if channels == 1 else "BGR" if recipe.is_bgr else _MODES[channels]
    how = f"images, prepared {source}: {', '.join([colours, *recipe.describe()])}"
    return Reading.of_files(paths, folder, load, how)


def _masks(target: SampleConsumer, recipe: Recipe, shades: Array) -> Values:
    """Zeros over the padding, for an input such as DETR's `pixel_mask`."""
    masks = {}
    for each in target.with_role(Role.MASK):
        if recipe.pad and len(each.axes) == 3:
            rows, columns = (
                np.linspace(0, whole, axis if isinstance(axis, int) else whole, False) < filled
                for axis, whole, filled in zip(
                    each.axes[1:], recipe.pad[::-1], shades.shape[:2], strict=True
                )
            )
            masks[each.name] = as_request(np.outer(rows, columns), each)
    return masks


def _layout(each: Input) -> tuple[int | None, int, Size | None] | None:
    """The channels' axis in one image and their number, and the size if the model fixes it."""
    sizes = [a if isinstance(a, int) else next(iter(a.demanded), None) for a in each.axes]
    kinds = [axis.kind if isinstance(axis, Dim) else None for axis in each.axes]
    found = [a for a in (-3, -1) if kinds[a] is not Kind.BATCH and sizes[a] in _MODES]
    found += [axis for axis in (-3, -1) if kinds[axis] is Kind.CHANNELS]
    if not found and (kinds[0] is not Kind.BATCH or len(sizes) == 4):
        return None  # without an axis of channels, only a batch of grey images fits
    height, width = sizes[-3:-1] if found[:1] == [-1] else sizes[-2:]
    fixed = (width, height) if width and height else None
    return (found[0], sizes[found[0]] or 3, fixed) if found else (None, 1, fixed)


def _default(channels: int) -> Recipe:
    if channels == 3:
        return Recipe(scale=1 / 255, mean=IMAGENET["image_mean"], std=IMAGENET["image_std"])
    return Recipe(scale=1 / 255)


def _open(path: Path, mode: str) -> tuple[Any, int]:
    """The image, and its value for white. A deep grey image is in floats, and not in `mode`."""
    images = _pillow("Image")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=images.DecompressionBombWarning),
            images.open(path) as image,
        ):
            if image.width * image.height > MOST_PIXELS_STORED or max(image.size) > LONGEST_SIDE:
                raise ValueError(
                    f"it is {image.width}x{image.height}, and the limits are "
                    f"{MOST_PIXELS_STORED:,} pixels and {LONGEST_SIDE:,} a side. Scale it down"
                )
            is_deep = _is_deep(image)
            image.load()
            _pillow("ImageOps").exif_transpose(image, in_place=True)  # phones store them unrotated
    except (images.UnidentifiedImageError, images.DecompressionBombError, SyntaxError) as error:
        raise ValueError(f"it cannot be read as an image ({error})") from error
    if image.mode[0] not in "IF":
        if is_deep:
            _check_shades(np.asarray(image.convert("RGB")).max(), "Pillow's 8 bits a colour")
        return image if image.mode == mode else image.convert(mode), 255
    values, white = np.asarray(image), 1 if image.mode == "F" else _WHITE_16
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, and an image of its type "
            f"is read as 0 to {white}. {_AS_ARRAYS}"
        )
    if image.mode == "I" and image.format == "TIFF" and 0 < values.max() <= 255:
        raise ValueError(f"its integers could be shades of 8 bits or dark ones of 16. {_AS_ARRAYS}")
    return images.fromarray(values.astype(np.float32)), white


def _is_deep(image: Any) -> bool:
    """Whether the file has over 8 bits a channel. Only the decoder's arguments show that."""
    return any(
        arguments[-1] > 255 if decoder == "ppm" else re.search(";16[BLN]", str(arguments))
        for decoder, _, _, arguments in image.tile
    )


def _check_shades(brightest: float, held_in: str) -> None:
    """A camera of 12 bits fills only the low end of 16, and little of that is left in 8."""
    if brightest < _FEWEST_SHADES:
        raise ValueError(
            f"it has more than 8 bits, and is so dark that only {int(brightest) + 1} shades "
            f"would be left in {held_in}. {_AS_ARRAYS}"
        )


def _pillow(module: str) -> Any:
    return library(f"PIL.{module}", "pillow", "images")
