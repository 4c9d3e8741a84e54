"""Load a vision model's processor, with only the parts that still images need."""

from typing import Any

import transformers
from transformers import PROCESSOR_MAPPING, AutoTokenizer, ImageProcessingMixin, ProcessorMixin
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from rollwright.core.errors import InputError
from rollwright.models.pretrained import read_config, reading


def load_processor(name: str) -> Any:
    """The parts for video and audio are None, since they need torchvision or torchaudio even to be constructed."""
    with reading(name, "image processor"):
        try:
            settings = _settings(name)
            kind = _processor_class(name, settings)
            parts = dict.fromkeys(kind.get_attributes())
            parts["image_processor"] = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        except (ImportError, ValueError) as error:
            if "torchvision" not in str(error).lower():
                raise
            raise InputError(
                f"To read images, transformers needs torchvision for the model {name!r}. "
                "Install it with `pip install torchvision`. A run on text alone does not need it."
            ) from error
        parts["tokenizer"] = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        takes_none: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        return takes_none.from_dict(settings | parts)


def processor_template(name: str) -> str | dict[str, str] | None:
    """Return the processor's chat template, which some models keep apart from their tokenizer's."""
    return _settings(name).get("chat_template")


def _settings(name: str) -> dict[str, Any]:
    return ProcessorMixin.get_processor_dict(name)[0]


def _processor_class(name: str, settings: dict[str, Any]) -> Any:
    """A family that borrows another's processor is not in transformers' table, and its files name the class."""
    if (family := type(read_config(name))) in PROCESSOR_MAPPING:
        return PROCESSOR_MAPPING[family]
    return getattr(transformers, (ImageProcessingMixin.get_image_processor_dict(name)[0] | settings)["processor_class"])
