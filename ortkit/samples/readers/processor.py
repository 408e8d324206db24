"""The settings that transformers saves for a model's image processor or feature extractor."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ortkit._util.text import format_names
from ortkit.samples.readers.base import SampleConsumer

_FILE, _OLD_FILE = "processor_config.json", "preprocessor_config.json"
_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
_METADATA = (*_TYPE_KEYS, "processor_class", "auto_map", "transformers_version", "return_tensors")
_INSTEAD = "Prepare the samples with transformers, and give them as a folder of .npz files"


@dataclass(frozen=True)
class Processor:
    file: str
    settings: dict[str, Any]
    """Empty if the model has no such file."""

    @property
    def family(self) -> str:
        """Such as "ViT", for ViTImageProcessorFast or ViTFeatureExtractor."""
        name = next((str(self.settings[key]) for key in _TYPE_KEYS if self.settings.get(key)), "")
        return re.sub("(ImageProcessor|FeatureExtractor).*", "", name)

    def refuse_all_but(self, known: Collection[str]) -> None:
        """Any other setting that is turned on may change what the model is given."""
        others = (key for key in self.settings if key not in known and key not in _METADATA)
        if unknown := [key for key in others if self.settings[key] and not key.startswith("_")]:
            raise self.refusal(f"sets {format_names(unknown)}")

    def refusal(self, what: str) -> ValueError:
        return ValueError(f"the model's {self.file} {what}, which ortkit cannot apply. {_INSTEAD}")


def find_processor(target: SampleConsumer, *parts: str) -> Processor:
    """transformers 5 saves the settings as one of `parts` of a file, and reads that first."""
    whole = target.settings(_FILE)
    for part in parts:
        if isinstance(whole.get(part), dict):
            return Processor(_FILE, whole[part])
    return Processor(_OLD_FILE, target.settings(_OLD_FILE))
