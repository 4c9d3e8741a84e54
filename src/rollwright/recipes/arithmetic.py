"""One-step word problems, which a 135M model learns to answer in minutes on a CPU."""

import json
import random
from itertools import product

_CONFIG = """\
out = "run"
steps = 24

[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"

[data]
path = "train.jsonl"

[reward]
name = "reward.py:score"

[rollout]
prompts_per_step = 8
samples_per_prompt = 8
max_new_tokens = 16

[optim]
lr = 2e-5
schedule = "linear"

[eval]
data = "test.jsonl"
every = 8

[checkpoint]
every = 12
keep = 1
"""

_REWARD = '''\
"""A reward names the arguments that it wants: response, answer, reasoning, label, prompt, rollout, or any column."""

import re


def score(response: str, label: int) -> float:
    """1 if the last number in the response is the right one."""
    numbers = re.findall(r"-?\\d+", response)
    return float(bool(numbers) and int(numbers[-1]) == label)
'''

_NAMES = ("Ava", "Ben", "Chloe", "Dan", "Emma", "Finn", "Grace", "Hugo", "Ivy", "Jack", "Lily", "Max")
_THINGS = ("apples", "books", "coins", "pencils", "stamps", "marbles", "cookies", "shells", "stickers", "cards")
_GAINS = ("gets {} more", "finds {} more", "buys {} more")
_LOSSES = ("gives away {}", "loses {}", "sells {}")


def files() -> dict[str, str]:
    rng = random.Random(0)
    sums = [(start, change) for start, change in product(range(2, 21), range(-9, 10)) if change and start + change > 0]
    rng.shuffle(sums)
    # No held-out sum is trained on, under any name or wording.
    held_out, trained = sums[:100], sums[100:]
    return {
        "config.toml": _CONFIG,
        "reward.py": _REWARD,
        "train.jsonl": "".join(_problem(rng, *each) for each in trained * 4),
        "test.jsonl": "".join(_problem(rng, *each) for each in held_out),
    }


def _problem(rng: random.Random, start: int, change: int) -> str:
    name, things = rng.choice(_NAMES), rng.choice(_THINGS)
    event = rng.choice(_GAINS if change > 0 else _LOSSES).format(abs(change))
    prompt = f"{name} has {start} {things} and {event}. How many {things} does {name} have now?"
    return json.dumps({"prompt": prompt, "label": start + change}) + "\n"
