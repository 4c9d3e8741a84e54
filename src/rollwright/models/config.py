"""The [model] section."""

from typing import Annotated, Any, Literal

from pydantic import Field

from rollwright.section import MayChange, Section


class ModelConfig(Section):
    """The policy."""

    name: str = Field(min_length=1)
    """A name on the Hugging Face hub, or a folder."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to the chat template, such as `enable_thinking`."""
    device: Annotated[str, MayChange] = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` is CUDA if there is one, else the CPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute type. `auto` is bfloat16 on a GPU that has it, else float32. Updates are kept in float32."""
