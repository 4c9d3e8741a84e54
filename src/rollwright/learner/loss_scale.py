"""Loss scaling, which keeps a backward pass within the narrow range of float16."""

from collections.abc import Mapping

import torch
from torch import Tensor

_LARGEST = 4
_BACK_OFF = 2
_GROWTH_INTERVAL = 50


class LossScale:
    """The factor of the loss is a power of two, so that dividing the gradient by it rounds nothing.

    A loss is a mean over tokens, so the factor follows their number, and `exponent` depends on the model alone. An
    update that overflows is computed again at a lower factor, since a batch of rollouts is too dear to drop.
    """

    def __init__(self, *, enabled: bool) -> None:
        self._enabled, self._exponent, self._clean_updates = enabled, _LARGEST, 0
        self._of_tokens = self._lowered = 0

    @property
    def factor(self) -> float:
        return 2.0 ** (self._of_tokens + self._exponent - self._lowered) if self._enabled else 1.0

    def begin(self, tokens: int) -> None:
        """Set the factor for an update of so many trained tokens."""
        self._of_tokens, self._lowered = tokens.bit_length(), 0

    def retries(self, *, is_finite: bool) -> bool:
        """Note how an update's gradient came out, and return whether to compute it again."""
        if not is_finite:  # at a factor of 1 the scaling is not the cause, and the exponent stays as it was
            if self.factor <= 1:
                return False
            self._lowered += _BACK_OFF
            return True
        self._exponent -= self._lowered
        self._clean_updates = 0 if self._lowered else self._clean_updates + 1
        if self._clean_updates == _GROWTH_INTERVAL:
            self._exponent, self._clean_updates = min(_LARGEST, self._exponent + 1), 0
        return False

    def state(self) -> dict[str, Tensor]:
        values = {"loss_scale/exponent": self._exponent, "loss_scale/clean_updates": self._clean_updates}
        return {key: torch.tensor(value) for key, value in values.items() if self._enabled}

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state` gave. That is empty if the checkpoint was written in another compute type."""
        self._exponent = int(state.get("loss_scale/exponent", _LARGEST))
        self._clean_updates = int(state.get("loss_scale/clean_updates", 0))
