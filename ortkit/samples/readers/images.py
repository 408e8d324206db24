"""Images: a sample for each file, prepared as preprocessor_config.json says or by a default."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ortkit.analysis.dims import Dim, Kind
from ortkit.analysis.signature import Input
from ortkit.memory.dtypes import Array
from ortkit.samples.readers.base import (
    Reading,
    SampleConsumer,
    Values,
    as_request,
    file_entries,
    library,
)

IMAGE_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
)
CONFIG = "preprocessor_config.json"

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BILINEAR = 2
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CONVNEXT_CROPS_BELOW = 384

_Size = tuple[int, int]  # width and height, in Pillow's order


@dataclass
class _Recipe:
    """The steps, in the order in which they are taken."""

    size: _Size | None = None
    shortest: int | None = None
    longest: int | None = None
    crop: _Size | None = None
    fit: _Size | None = None
    """The model's fixed size, which an image is scaled to cover and is then cropped to."""
    resample: int = _BILINEAR
    scale: float = 1
    mean: Any = None
    std: Any = None
    is_bgr: bool = False

    def describe(self) -> Iterator[str]:
        if self.size:
            yield "resized to {}x{}".format(*self.size)
        elif self.shortest:
            yield f"resized to {self.shortest} on the shorter side"
        elif self.longest:
            yield f"resized to {self.longest} on the longer side"
        if self.crop:
            yield "centre-cropped to {}x{}".format(*self.crop)
        if self.fit:
            yield "scaled and centre-cropped to {}x{}".format(*self.fit)
        if not (self.size or self.shortest or self.longest or self.crop or self.fit):
            yield "at their own sizes"
        yield f"from 0 to {255 * self.scale:.3g}"
        if self.mean is not None:
            yield f"normalised by mean {self.mean} and deviation {self.std}"

    def resized(self, image: Any) -> Any:
        if self.size:
            image = image.resize(self.size, self.resample)
        elif self.shortest or self.longest:
            limits = ((self.shortest, min(image.size)), (self.longest, max(image.size)))
            wanted, side = min(((n, s) for n, s in limits if n), key=lambda pair: pair[0] / pair[1])
            image = image.resize([max(1, n * wanted // side) for n in image.size], self.resample)
        if self.crop:
            left, top = (
                (have - want) // 2 for have, want in zip(image.size, self.crop, strict=True)
            )
            image = image.crop((left, top, left + self.crop[0], top + self.crop[1]))
        if self.fit and image.size != self.fit:
            image = _pillow("ImageOps").fit(image, self.fit, self.resample)
        return image

    def pixels(self, image: Any) -> Array:
        """Height by width by channels."""
        pixels = np.atleast_3d(np.asarray(image))
        if self.scale != 1:
            pixels = pixels.astype(np.float32) * np.float32(self.scale)
        if self.mean is not None:
            pixels = (pixels - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        return pixels[..., ::-1] if self.is_bgr else pixels


def read_images(paths: Sequence[Path], folder: Path, target: SampleConsumer) -> Reading:
    each = target.image_input
    layout = each and _layout(each)
    if not (each and layout):
        raise ValueError(f"it holds images, and the model takes {target.describe_inputs()}")
    channel_axis, channels, fixed = layout
    config = target.settings(CONFIG)
    try:
        recipe = _from_config(config) if config else _default(channels)
    except (TypeError, KeyError) as error:
        raise ValueError(f"the model's {CONFIG} has a size that is not understood") from error
    if fixed != (recipe.crop or recipe.size):
        recipe.fit = fixed
    if each.port.category != "float":  # the model does its own arithmetic
        recipe.scale, recipe.mean = 1, None

    def load(path: Path) -> Values:
        pixels = recipe.pixels(recipe.resized(_open(path, _MODES[channels])))
        if channel_axis is None:
            return {each.name: as_request(pixels[..., 0], each)}
        return {each.name: as_request(np.moveaxis(pixels, -1, channel_axis), each)}

    source = f"as {CONFIG} says" if config else f"by default, as the model has no {CONFIG}"
    colours = "grey" if channels == 1 else "BGR" if recipe.is_bgr else _MODES[channels]
    how = f"images, prepared {source}: {', '.join([colours, *recipe.describe()])}"
    return Reading(file_entries(paths, folder, load), how)


def _layout(each: Input) -> tuple[int | None, int, _Size | None] | None:
    """The channels' axis in one image and their number, and the size if the model fixes it."""
    sizes = [a if isinstance(a, int) else next(iter(a.demanded), None) for a in each.axes]
    kinds = [axis.kind if isinstance(axis, Dim) else None for axis in each.axes]
    found = [a for a in (-3, -1) if kinds[a] is not Kind.BATCH and sizes[a] in _MODES]
    found += [axis for axis in (-3, -1) if kinds[axis] is Kind.CHANNELS]
    if not found and kinds[0] is not Kind.BATCH and len(sizes) == 3:
        return None
    if not found and len(sizes) == 4:
        return None
    height, width = sizes[-3:-1] if found[:1] == [-1] else sizes[-2:]
    fixed = (width, height) if width and height else None
    return (found[0], sizes[found[0]] or 3, fixed) if found else (None, 1, fixed)


def _default(channels: int) -> _Recipe:
    if channels == 3:
        return _Recipe(scale=1 / 255, mean=_IMAGENET_MEAN, std=_IMAGENET_STD)
    return _Recipe(scale=1 / 255)


def _from_config(config: dict[str, Any]) -> _Recipe:
    """Reads the settings as the image processors of transformers do."""
    recipe = _Recipe(resample=config.get("resample", _BILINEAR))
    if config.get("do_center_crop", True) and (crop := config.get("crop_size")):
        recipe.crop = (crop, crop) if isinstance(crop, int) else (crop["width"], crop["height"])
    if config.get("do_resize", True) and (size := config.get("size")):
        if isinstance(size, int):
            keeps_aspect = recipe.crop or "crop_pct" in config or "max_size" in config
            size = {"shortest_edge": size} if keeps_aspect else [size, size]
        if isinstance(size, list):
            size = {"height": size[0], "width": size[-1]}
        recipe.size = (size["width"], size["height"]) if size.get("width") else None
        recipe.shortest = size.get("shortest_edge")
        recipe.longest = size.get("longest_edge") or config.get("max_size")
    if (side := recipe.shortest) and config.get("crop_pct"):
        if side < _CONVNEXT_CROPS_BELOW:
            recipe.shortest, recipe.crop = int(side / config["crop_pct"]), (side, side)
        else:
            recipe.size = (side, side)
    if config.get("do_rescale", True):
        recipe.scale = config.get("rescale_factor", 1 / 255)
    if config.get("do_normalize", True) and config.get("image_mean") is not None:
        recipe.mean, recipe.std = config["image_mean"], config["image_std"]
    recipe.is_bgr = bool(config.get("do_flip_channel_order"))
    return recipe


def _open(path: Path, mode: str) -> Any:
    images = _pillow("Image")
    try:
        with images.open(path) as stored:
            image = _pillow("ImageOps").exif_transpose(stored)  # phones store photos unrotated
    except (images.UnidentifiedImageError, images.DecompressionBombError, SyntaxError) as error:
        raise ValueError(f"it cannot be read as an image ({error})") from error
    if image.mode.startswith("I;16"):  # converting would clip it at 255
        image = images.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert(mode)


def _pillow(module: str) -> Any:
    return library(f"PIL.{module}", "pillow", "images")
