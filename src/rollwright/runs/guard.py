"""Decide what a step's mismatch means: nothing, a warning, or the end of the run."""

import logging
import math

from rollwright.algorithms.mismatch import exceeds
from rollwright.core.errors import RunError
from rollwright.core.types import Mismatch, Update

log = logging.getLogger(__name__)

_WARN_KL = 0.005
_FLOAT32_GAP = 5e-4
_MAX_IN_A_ROW = 3
_ROUNDING = ' A low temperature magnifies the rounding of 16 bits: try model.dtype = "float32".'
_CAUSES = """The likely causes:
  - the engine serves old or partly updated weights;
  - the model's output depends on what shares its batch, as with rotary scaling that follows the longest sequence;
  - rounding, in 16 bits or at a very low temperature: try model.dtype = "float32".
If the gap is expected, raise guard.max_mismatch_kl."""


class Guard:
    """The learner skips an update over the limit. This counts such steps, and those with a non-finite gradient."""

    def __init__(self, limit: float, *, float32: bool) -> None:
        self._limit, self._float32 = limit, float32
        self._mismatched = self._non_finite = 0

    def check_start(self, probed: Mismatch | None) -> None:
        # The probe is only a few tokens, so it stops a run only for a gap that rounding cannot explain.
        if probed is not None and exceeds(probed, 10 * self._limit):
            raise RunError(f"Before any training, {self._describe(probed)}.\n{_CAUSES}")

    def check_step(self, step: int, update: Update, mismatch: Mismatch | None) -> None:
        """Warn, or raise `RunError`. `mismatch` is None for a step that could measure none."""
        if update.reference is not None and exceeds(update.reference, self._limit):
            raise RunError(
                f"Before any update, the policy and its reference differ by a k3 KL of {update.reference.k3_kl:.2g}. "
                "They should be the same model, so the KL term would be wrong."
            )
        if mismatch is not None and self._limit < math.inf:
            self._check_mismatch(step, mismatch, skipped=update.mismatch is not None)
        self._non_finite = 0 if update.finite else self._non_finite + 1
        if self._non_finite >= _MAX_IN_A_ROW:
            raise RunError(
                f"The gradient held NaN or infinity for {_MAX_IN_A_ROW} steps in a row. "
                "Try a lower optim.lr, and check any loss of your own."
            )
        if self._non_finite:
            log.warning("Step %d: the gradient held NaN or infinity, so the update was skipped.", step)
        if update.metrics.get("correction/masked", 0) + update.metrics.get("correction/vetoed", 0) > 0.9:
            log.warning(
                "Step %d: the importance weights of nearly all tokens were 0, so little was learned. Widen the bounds "
                "under [correction], or lower the staleness.",
                step,
            )
        if self._limit < math.inf:
            _check_distribution(step, update)

    def _check_mismatch(self, step: int, mismatch: Mismatch, *, skipped: bool) -> None:
        self._mismatched = self._mismatched + 1 if exceeds(mismatch, self._limit) else 0
        if self._mismatched >= _MAX_IN_A_ROW:
            raise RunError(f"For {_MAX_IN_A_ROW} steps in a row, {self._describe(mismatch)}.\n{_CAUSES}")
        if self._mismatched:
            log.warning("Step %d: %s.%s", step, self._describe(mismatch), " The update was skipped." if skipped else "")
        elif exceeds(mismatch, _WARN_KL) or (self._float32 and mismatch.max_abs > _FLOAT32_GAP):
            gaps = f"k3 KL {mismatch.k3_kl:.2g}, at most {mismatch.max_abs:.2g}"
            hint = "" if self._float32 else _ROUNDING
            log.warning("Step %d: sampler and learner differ by more than usual (%s).%s", step, gaps, hint)

    def _describe(self, mismatch: Mismatch) -> str:
        return f"sampler and learner disagree: the k3 KL is {mismatch.k3_kl:.2g}, and the limit {self._limit:g}"


def _check_distribution(step: int, update: Update) -> None:
    """Warn if the sampled tokens are too unlikely.

    A fair sample's mean logprob is minus the entropy, and top-p and top-k only raise it.
    """
    if update.offpolicy is None or update.mismatch is None or update.mismatch.tokens < update.offpolicy.tokens:
        return  # stale tokens came from another distribution than the one whose entropy is known
    if "policy/grammar_mass" in update.metrics:
        return  # a grammar may force any token, however unlikely
    logprob, entropy = update.metrics["policy/logprob"], update.metrics["policy/entropy"]
    # A logprob's standard deviation is 2 or 3, so the second term is some four standard errors.
    if logprob + entropy < -(0.3 + 10 / update.offpolicy.tokens**0.5):
        found = f"the sampled tokens' mean logprob is {logprob:.2f}, where the entropy predicts {-entropy:.2f}"
        log.warning("Step %d: %s. The engine may be drawing from the wrong distribution.", step, found)
