"""Give rollouts their rewards."""

import sys
from collections.abc import Iterable
from dataclasses import replace

from rollwright.errors import InputError
from rollwright.plugins import code_fingerprint
from rollwright.rewards.callers import Caller, InProcess, InWorkers, is_async
from rollwright.rewards.config import RewardConfig
from rollwright.rewards.function import BUILTINS, Signature, load_function
from rollwright.rewards.worker import Assignment
from rollwright.types import Prompt, Reward, Rollout


class RewardScorer:
    def __init__(self, config: RewardConfig) -> None:
        name = config.name
        self._builtin = BUILTINS.get(name) if isinstance(name, str) else None
        if config.strict and self._builtin is None:
            raise InputError(f"reward.strict is for the built-in rewards only ({', '.join(BUILTINS)}).")
        function = load_function(name, strict=config.strict) if isinstance(name, str) else name
        self.fingerprint = "built in" if self._builtin else code_fingerprint(function)
        self._signature = Signature(function)
        self._timeout = config.timeout or (10.0 if self._builtin else 120.0)
        self._call: Caller = (
            InWorkers(Assignment(name, config.strict, self._timeout, list(sys.path)), config.workers)
            if isinstance(name, str) and not is_async(function)
            else InProcess(function, self._timeout, config.workers)
        )

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Refuse, before any training, a row that could never be scored."""
        for prompt in prompts:
            self._signature.check(prompt)
            if self._builtin is not None:
                try:
                    self._builtin.read_label(prompt.label)
                except ValueError as error:
                    raise InputError(f"{prompt.id}: {error}.") from None

    async def __call__(self, prompt: Prompt, rollout: Rollout) -> Rollout:
        try:
            result = await self._call(self._signature.arguments(prompt, rollout))
        except TimeoutError:
            # A built-in overruns only on what the model wrote, such as a tower of powers, and that is a wrong answer.
            late = f"The reward took more than {self._timeout:g} s (reward.timeout)."
            result = Reward(0.0, {"too_costly": True}) if self._builtin else late
        return replace(rollout, error=result) if isinstance(result, str) else replace(rollout, reward=result)

    async def close(self) -> None:
        await self._call.close()
