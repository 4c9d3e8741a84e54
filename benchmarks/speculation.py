"""Count the decode steps that speculation would save on the long-tail benchmark, if verifying a draft were free.

A draft is right only where it is the token that the seed gives, so the answers that were sampled decide the count.
"""

import argparse
import json
import tempfile
from collections import Counter, defaultdict
from functools import partial
from unittest.mock import patch

from long_tail import LONGEST, WithSetLengths
from workloads import MODEL

import rollwright
from rollwright.core.types import Rollout
from rollwright.recipes.arithmetic import make_data

PROMPTS, SAMPLES, LONGEST_MATCH = 4, 2, 6

Tokens = list[int]
Group = tuple[Tokens, list[Tokens]]
"""A prompt, and its answers."""


class Drafter:
    """It guesses the token that most often followed the longest match of the last few tokens."""

    def __init__(self) -> None:
        self._followers: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)

    def learn(self, tokens: Tokens, start: int, end: int) -> None:
        for place in range(start, end):
            for size in range(1, min(place, LONGEST_MATCH) + 1):
                self._followers[tuple(tokens[place - size : place])][tokens[place]] += 1

    def is_right(self, tokens: Tokens, place: int) -> bool:
        for size in range(min(place, LONGEST_MATCH), 0, -1):
            if followers := self._followers.get(tuple(tokens[place - size : place])):
                return followers.most_common(1)[0][0] == tokens[place]
        return False


def decode_steps(groups: list[Group], draft_tokens: int) -> int:
    """Of one batch. The answers after the first `SAMPLES` of a group stand in for those of the last epoch."""
    running, steps = [], 0
    for prompt, answers in groups:
        (drafter := Drafter()).learn(prompt, 0, len(prompt))
        for answer in answers[SAMPLES:]:
            drafter.learn(prompt + answer, len(prompt), len(prompt + answer))
        running += [(drafter, prompt + answer, len(prompt) + 1) for answer in answers[:SAMPLES]]
    while running := [(drafter, tokens, place) for drafter, tokens, place in running if place < len(tokens)]:
        steps += 1
        for index, (drafter, tokens, start) in enumerate(running):
            place = start
            while place < min(start + draft_tokens, len(tokens) - 1) and drafter.is_right(tokens, place):
                place += 1
            drafter.learn(tokens, start, place + 1)
            running[index] = drafter, tokens, place + 1
    return steps


def sample_groups(prompts: int) -> list[Group]:
    answers: defaultdict[tuple[int, ...], dict[str, Tokens]] = defaultdict(dict)

    def keep(rollout: Rollout) -> float:
        (segment,) = rollout.segments
        answers[tuple(segment.ids[~segment.mask].tolist())][rollout.id] = segment.ids[segment.mask].tolist()
        return 0

    rows = list(map(json.loads, make_data.files()["train.jsonl"].splitlines()))
    with tempfile.TemporaryDirectory() as out, patch("rollwright.build.SingleTurn", partial(WithSetLengths, sigma=1.5)):
        rollwright.train(
            out=out,
            steps=1,
            model={"name": MODEL, "device": "cpu", "dtype": "float32"},
            data={"path": rows, "shuffle": False},
            reward=keep,
            rollout={"prompts_per_step": prompts, "samples_per_prompt": 2 * SAMPLES, "max_new_tokens": LONGEST},
            batches={"sample_only": True},
            log={"quiet": True},
        )
    return [(list(prompt), [each[name] for name in sorted(each)]) for prompt, each in sorted(answers.items())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    groups = sample_groups(PROMPTS * parser.parse_args().steps)
    batches = [groups[start : start + PROMPTS] for start in range(0, len(groups), PROMPTS)]
    counts = {size: sum(decode_steps(batch, size) for batch in batches) for size in (0, 1, 3, 8)}
    for size, count in counts.items():
        print(f"Drafts of up to {size} tokens: {count:,} decode steps, {counts[0] / count:.2f}x fewer")


if __name__ == "__main__":
    main()
