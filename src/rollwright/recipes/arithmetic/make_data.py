"""Generate word problems of one addition or subtraction."""

import json
import random
from itertools import product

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
        "train.jsonl": "".join(_problem(rng, *each) for each in trained * 4),
        "test.jsonl": "".join(_problem(rng, *each) for each in held_out),
    }


def _problem(rng: random.Random, start: int, change: int) -> str:
    name, things = rng.choice(_NAMES), rng.choice(_THINGS)
    event = rng.choice(_GAINS if change > 0 else _LOSSES).format(abs(change))
    prompt = f"{name} has {start} {things} and {event}. How many {things} does {name} have now?"
    return json.dumps({"prompt": prompt, "label": start + change}) + "\n"
