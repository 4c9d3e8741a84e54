"""The [model] and [lora] sections."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from rollwright.core.section import MayChange, Section

QUANTIZATION_FILE = "quantization_config.json"
"""Beside an adapter, it describes the 4-bit base that the adapter was trained on."""

TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt", ".json")
"""A value that ends in one of these names a file, even if the file is missing."""
ALL_LINEAR, EXPERTS = "all-linear", "experts"
"""The values of `lora.targets` that are not names of linear layers."""

Recompute = bool | Literal["partly"]
"""What of a layer is computed again in the backward pass: all, nothing, or all but its products and its attention."""


def is_jinja(value: str) -> bool:
    return "{{" in value or "{%" in value


def _check_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise ValueError("should be auto, cpu, cuda, cuda:N or mps")
    return name


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class ModelConfig(Section):
    """The policy."""

    name: str = Field(min_length=1)
    """A model or a peft adapter, by its name on the Hugging Face hub or its folder. Or a run folder, or one of its
    checkpoints. From Python, also a loaded model."""
    adapter: str | None = Field(default=None, min_length=1)
    """A peft adapter to put on `name`, in place of the base model that the adapter itself names."""
    chat_template: str | None = Field(default=None, min_length=1)
    """In place of the model's own: Jinja text, a file of it, or a model whose template to take."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat template, such as `enable_thinking`."""
    response_template: dict[str, Any] = Field(default_factory=dict)
    """How the model writes reasoning and tool calls, as a response template of transformers. Unset: the
    tokenizer's own, or the known form that the chat template writes."""
    device: Annotated[str, AfterValidator(_check_device), MayChange] = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` is CUDA if there is one, else the CPU."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The compute type. `auto` is bfloat16 on a GPU that has it, and float16 with loss scaling on one that has not. On
    a CPU it is bfloat16 [where that is fast](reference/weights.md#the-compute-type), and otherwise float32. Updates
    are kept in float32."""
    compile: Annotated[bool | None, MayChange] = None
    """Compile the decoder's layers with `torch.compile`, for the built-in engine and for a learner on one device.
    Unset: on CUDA only. What cannot be compiled runs as it is."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen weights of the decoder's linear layers in 4 bits (QLoRA). It turns [lora] on, and needs the
    `quantize` extra and the built-in engine."""
    memory_gb: Annotated[float | None, MayChange] = Field(default=None, gt=0)
    """The most memory that the run may take on its device, in GB. Unset: what is free when it starts."""
    image_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to a vision model's image processor, such as `max_pixels` or `do_image_splitting`."""
    image_cache_gb: Annotated[float | None, MayChange] = Field(default=None, ge=0)
    """The host memory in which each process keeps what a frozen vision tower has made of recent images. Unset: 1 GB,
    or a twentieth of the memory of a run on a CPU if that is less."""
    train_vision_tower: bool = False
    """Train the image encoder too."""
    train_projector: bool = False
    """Train the layers between the image encoder and the language model too."""
    routing_replay: bool = True
    """For a mixture of experts: record each token's experts when sampling, and use the same when learning (R3)."""

    @property
    def image_cache_bytes(self) -> int:
        return int(1e9 * (1 if self.image_cache_gb is None else self.image_cache_gb))

    def without_adapter(self, name: str | None = None) -> Self:
        """Return these settings for the base model alone, or for another whole model."""
        return self.model_copy(update={"name": name or self.name, "adapter": None})


class LoraConfig(Section):
    """Train low-rank adapters and not the weights. Without this section, all weights train."""

    rank: int | None = Field(default=None, ge=1)
    """16 if the section is there and this is not."""
    alpha: int | None = Field(default=None, ge=1)
    """An adapter's output is scaled by alpha / rank. Unset: twice the rank."""
    targets: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()
    """What to adapt: last names of linear layers, such as `q_proj`; `all-linear`, which is all but the output head;
    and `experts`, the routed experts. Empty: `all-linear`."""
    export: Annotated[Literal["merged", "adapter"], MayChange] = "merged"
    """What `model/` holds: the whole model in float32 with the adapter added in, or the adapter alone. `adapter/`
    holds the adapter either way."""


@dataclass(frozen=True)
class Parallelism:
    """How a model is split over the learner's ranks."""

    ranks: int = 1
    tp: int = 1
    ep: int = 1
    cp: int = 1

    @property
    def shares(self) -> int:
        """Of the batch. The ranks of a tensor or context group work on the same."""
        return self.ranks // (self.tp * self.cp)
