"""Which prompt comes when."""

from collections.abc import Sequence

import numpy as np

from rollwright.errors import InputError
from rollwright.types import Prompt, derive_seed


class PromptOrder:
    """An endless sequence that depends on the seed alone, so that a count of draws is the whole data cursor."""

    def __init__(self, prompts: Sequence[Prompt], seed: int, *, shuffle: bool) -> None:
        self._prompts, self._seed, self._shuffle = prompts, seed, shuffle
        self._epoch, self._order = -1, np.arange(len(prompts))

    def __getitem__(self, draw: int) -> Prompt:
        epoch, place = divmod(draw, len(self._prompts))
        if self._shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, _permutation(len(self._prompts), self._seed, "epoch", epoch)
        return self._prompts[int(self._order[place])]


def hold_out(prompts: Sequence[Prompt], share: float, seed: int) -> tuple[list[Prompt], list[Prompt]]:
    """The prompts to train on and those held out, each in file order."""
    count = max(1, round(share * len(prompts)))
    if count >= len(prompts):
        raise InputError(f"eval.holdout = {share} leaves none of the {len(prompts)} prompts to train on.")
    held = set(_permutation(len(prompts), seed, "holdout")[:count].tolist())
    return [p for i, p in enumerate(prompts) if i not in held], [p for i, p in enumerate(prompts) if i in held]


def _permutation(size: int, *seed: int | str) -> np.ndarray:
    # NumPy promises a bit generator's raw stream across releases, and makes no such promise for `permutation`.
    return np.argsort(np.random.PCG64(derive_seed(*seed)).random_raw(size), kind="stable")
