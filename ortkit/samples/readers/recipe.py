"""The steps from an image to a model's pixels, and reading them from a processor's settings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortkit.memory.dtypes import Array
from ortkit.samples.readers.processor import Processor

MOST_PIXELS_FED = 40_000_000

Size = tuple[int, int]  # width and height, in Pillow's order

_BILINEAR, _BICUBIC = 2, 3
_MOST_ENLARGED = 20_000_000
_MOST_RESIZED_WHOLE = 4_000_000
_CONVNEXT_CROPS_BELOW = 384

IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_HALVES = {"image_mean": (0.5,) * 3, "image_std": (0.5,) * 3}
_DETR = ("Detr", "ConditionalDetr", "DeformableDetr", "GroundingDino")
# What a class does where an older file is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("ViT", "MobileNetV1", "MobileNetV2"), _HALVES),
    **dict.fromkeys(("Beit", "DeiT", "DPT", "Siglip"), _HALVES | {"resample": _BICUBIC}),
    **dict.fromkeys((*_DETR, "Segformer"), IMAGENET),
    "ConvNext": _HALVES | {"crop_pct": 0.875},
    "EfficientNet": _HALVES | {"include_top": True, "do_center_crop": False},
    "LayoutLMv2": {"do_flip_channel_order": True, "do_rescale": False},
    "Levit": IMAGENET | {"resample": _BICUBIC, "crop_pct": 0.875},
    "MobileViT": {"do_flip_channel_order": True, "do_normalize": False},
    "RTDetr": {"do_normalize": False, "do_pad": False},
    "Sam": IMAGENET | {"pad_size": {"height": 1024, "width": 1024}},
}
# These pad only to `pad_size`, or to the largest image in a batch. Others pad in their own ways.
_PAD_PLAINLY = ("", *_DETR, "RTDetr", "Sam")
_ONE_SIZE_IS_SQUARE = ("Beit", "DeiT", "DPT", "OwlViT", "Segformer", "ViT")
# These take steps that no setting shows.
_OWN_STEPS = ("Donut", "Idefics2", "Nougat", "Owlv2", "Perceiver", "Yolos", "ZoeDepth")
_APPLIED = (
    *("do_resize", "size", "max_size", "resample", "keep_aspect_ratio", "ensure_multiple_of"),
    *("do_center_crop", "crop_size", "crop_pct", "do_flip_channel_order", "do_convert_rgb"),
    *("do_rescale", "rescale_factor", "rescale_offset", "do_normalize", "image_mean", "image_std"),
    *("include_top", "do_pad", "pad_size"),
)
# These are about labels, masks, text or how the result is held.
_NOT_ABOUT_PIXELS = (
    *("format", "do_convert_annotations", "do_reduce_labels", "reduce_labels", "ignore_index"),
    *("num_labels", "mask_size", "mask_pad_size", "apply_ocr", "ocr_lang", "tesseract_config"),
    *("data_format", "default_to_square", "device", "disable_grouping", "image_seq_length"),
    "do_flip_channels",  # in MobileViT's old files, though transformers never read it
)


@dataclass
class Recipe:
    """The steps, in the order in which they are taken."""

    size: Size | None = None
    keeps_aspect: bool = False
    """Scale both sides alike, by whichever of the two scales to `size` is nearer to 1."""
    multiple: int = 1
    shortest: int | None = None
    longest: int | None = None
    crop: Size | None = None
    fit: Size | None = None
    """The model's fixed size, which an image is scaled to cover and is then cropped to."""
    resample: int = _BILINEAR
    scale: float = 1
    offset: float = 0
    mean: Any = None
    std: Any = None
    is_bgr: bool = False
    pad: Size | None = None

    def describe(self) -> Iterator[str]:
        if self.size:
            yield "resized to {}{}x{}".format("about " * self.keeps_aspect, *self.size)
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
        yield f"from {self.offset:g} to {255 * self.scale + self.offset:.3g}"
        if self.mean is not None:
            yield f"normalised by mean {self.mean} and deviation {self.std}"
        if self.pad:
            yield "padded to {}x{}".format(*self.pad)

    def resized(self, image: Any) -> Any:
        size = self._new_size(*image.size)
        kept = self.crop or (self.fit and _largest_like(self.fit, size)) or size
        left, top = ((have - want) // 2 for have, want in zip(size, kept, strict=True))
        box = (left, top, left + kept[0], top + kept[1])
        is_part = kept != size and min(left, top) >= 0
        if size != image.size and is_part and size[0] * size[1] > _MOST_RESIZED_WHOLE:
            # A thin image would be vast once resized, so resize only the part that is kept.
            edges = zip(box, image.size * 2, size * 2, strict=True)
            part = [edge * old / new for edge, old, new in edges]
            image = image.resize(_checked(kept, image.size), self.resample, part)
        else:
            if size != image.size:
                image = image.resize(_checked(size, image.size), self.resample)
            if self.crop:
                image = image.crop(box)
        if self.fit and image.size != self.fit:
            width, height = _largest_like(self.fit, image.size)
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.resize(self.fit, self.resample, (left, top, left + width, top + height))
        _checked(image.size, image.size)
        return image

    def pixels(self, shades: Array) -> Array:
        """From shades of 0 to 255. Both are height by width by channels."""
        pixels = shades.astype(np.float32)
        pixels *= np.float32(self.scale)
        pixels += np.float32(self.offset)
        if self.mean is not None:
            pixels -= np.array(self.mean, np.float32)
            pixels /= np.array(self.std, np.float32)
        return pixels

    def padded(self, pixels: Array) -> Array:
        if not self.pad:
            return pixels
        height, width = pixels.shape[:2]
        if width > self.pad[0] or height > self.pad[1]:
            raise ValueError(f"at {width}x{height}, it is larger than the model's 'pad_size'")
        return np.pad(pixels, [(0, self.pad[1] - height), (0, self.pad[0] - width), (0, 0)])

    def _new_size(self, width: int, height: int) -> Size:
        """Rounded in each case as transformers rounds it."""
        short, long = sorted((width, height))
        if self.size:
            scales = [self.size[1] / height, self.size[0] / width]
            if self.keeps_aspect:
                scales = [min(scales, key=lambda scale: abs(1 - scale))] * 2
            step = self.multiple
            return (
                max(1, round(scales[1] * width / step)) * step,
                max(1, round(scales[0] * height / step)) * step,
            )
        if self.shortest:
            exact: float = self.shortest
            if self.longest and long / short * exact > self.longest:
                exact = self.longest * short / long
            if round(exact) != short:
                short, long = round(exact), int(exact * long / short)
        elif self.longest:
            short, long = int(short * (self.longest / long) + 0.5), self.longest
        return (max(1, short), long) if width < height else (long, max(1, short))


def _largest_like(shape: Size, within: Size) -> Size:
    scale = min(within[0] / shape[0], within[1] / shape[1])
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def _checked(size: Size, stored: Size) -> Size:
    most = MOST_PIXELS_FED if size[0] * size[1] <= stored[0] * stored[1] else _MOST_ENLARGED
    if size[0] * size[1] > most:
        raise ValueError(
            "it is {}x{}, and would be given to the model at {}x{}, ".format(*stored, *size)
            + f"which is over the limit of {most:,} pixels. Crop it, or leave it out"
        )
    return size


def read_recipe(processor: Processor) -> Recipe:
    """Reads the settings as the image processors of transformers do, or refuses them by name."""
    family = processor.family
    given = {key: value for key, value in processor.settings.items() if value is not None}
    config = _DEFAULTS.get(family, {}) | given
    is_unused = family == "DPT" and not config.get("do_pad")
    processor.refuse_all_but((*_APPLIED, *_NOT_ABOUT_PIXELS, *["size_divisor"] * is_unused))
    if config.get("do_pad") and family not in _PAD_PLAINLY:
        raise processor.refusal(f"sets 'do_pad' for a processor of the type {family!r}")
    if family in _OWN_STEPS:
        raise processor.refusal(f"has the 'image_processor_type' {family!r}")
    recipe = Recipe(resample=config.get("resample", _BILINEAR))
    if config.get("do_center_crop", True) and config.get("crop_size"):
        recipe.crop = _read_size(processor, "crop_size", config["crop_size"])
    if config.get("do_resize", True) and config.get("size"):
        _read_resize(processor, config, recipe)
    if config.get("do_pad", True) and config.get("pad_size"):
        recipe.pad = _read_size(processor, "pad_size", config["pad_size"])
    if config.get("do_rescale", True):
        recipe.scale = config.get("rescale_factor", 1 / 255)
        recipe.offset = -1 if config.get("rescale_offset") else 0
    if config.get("do_normalize", "image_mean" in config):
        if not config.keys() >= {"image_mean", "image_std"}:
            raise processor.refusal("normalises without an 'image_mean' and an 'image_std'")
        recipe.mean, recipe.std = config["image_mean"], config["image_std"]
    if config.get("include_top"):  # EfficientNet divides by the deviation once more
        recipe.std = np.multiply(recipe.std or 1, config.get("image_std", 1)).round(9).tolist()
        recipe.mean = recipe.mean or 0
    recipe.is_bgr = bool(config.get("do_flip_channel_order"))
    return recipe


def _read_resize(processor: Processor, config: dict[str, Any], recipe: Recipe) -> None:
    size, family = config["size"], processor.family
    keeps_aspect = recipe.crop or family in _DETR or config.keys() & {"crop_pct", "max_size"}
    if isinstance(size, int) and keeps_aspect and family not in _ONE_SIZE_IS_SQUARE:
        size = {"shortest_edge": size, "longest_edge": 1333 if family in _DETR else None}
    edges = {key: n for key, n in size.items() if n} if isinstance(size, dict) else {}
    if edges and edges.keys() <= {"shortest_edge", "longest_edge"}:
        recipe.shortest = edges.get("shortest_edge")
        recipe.longest = config.get("max_size") or edges.get("longest_edge")
    else:
        recipe.size = _read_size(processor, "size", size)
    recipe.keeps_aspect = bool(config.get("keep_aspect_ratio"))
    recipe.multiple = config.get("ensure_multiple_of") or 1
    if not recipe.size and (recipe.keeps_aspect or recipe.multiple > 1):
        raise processor.refusal("sets 'keep_aspect_ratio' or 'ensure_multiple_of' for one edge")
    if not (share := config.get("crop_pct")) or (family == "Levit" and recipe.size):
        return
    if not (side := recipe.shortest):
        raise processor.refusal("sets 'crop_pct' without a 'shortest_edge'")
    if family in ("Levit", "PoolFormer"):
        recipe.shortest = int(side / share)
    elif side < _CONVNEXT_CROPS_BELOW:
        recipe.shortest, recipe.crop = int(side / share), (side, side)
    else:
        recipe.size = (side, side)


def _read_size(processor: Processor, key: str, size: Any) -> Size:
    match {k: n for k, n in size.items() if n} if isinstance(size, dict) else size:
        case int(side) | [int(side)]:
            return side, side
        case [int(height), int(width)]:
            return width, height
        case {"height": int(height), "width": int(width), **more} if not more:
            return width, height
    raise processor.refusal(f"sets {key!r} to {size}")
