"""Generate a café's orders: a few with their tickets, and many with only the amount that was paid."""

import json
import random
from collections.abc import Sequence

from rollwright.recipes.orders.reward import DRINKS, price

_SIZES = {"S": ("small", "little", "short"), "M": ("medium", "regular", "normal"), "L": ("large", "big", "huge")}
_COUNTS: dict[int, tuple[str, ...]] = {
    1: ("a", "one"),
    2: ("two", "a couple of", "a pair of"),
    3: ("three",),
    4: ("four",),
    6: ("half a dozen",),
}
_OPENINGS = ("Can I get", "I'd like", "Hi, we'll have", "Please bring", "Give me")
_ASIDES = ("", " Thanks!", " We are at table {}.", " I have {} minutes.", " It is for room {}.")
_EXAMPLES, _HELD_OUT, _TRAINED = 24, 200, 800


def files() -> dict[str, str]:
    rng, orders = random.Random(0), dict[str, str]()
    while len(orders) < _EXAMPLES + _HELD_OUT + _TRAINED:
        orders.setdefault(*_order(rng))
    examples = [{"prompt": order, "response": ticket} for order, ticket in orders.items()][:_EXAMPLES]
    paid = [{"prompt": order, "cents": price(ticket)} for order, ticket in orders.items()][_EXAMPLES:]
    parts: dict[str, Sequence[object]] = {
        "examples.jsonl": examples,
        "test.jsonl": paid[:_HELD_OUT],
        "train.jsonl": paid[_HELD_OUT:],
    }
    return {name: "".join(json.dumps(row) + "\n" for row in rows) for name, rows in parts.items()}


def _order(rng: random.Random) -> tuple[str, str]:
    drink, size, count = rng.choice(list(DRINKS)), rng.choice(list(_SIZES)), rng.choice(list(_COUNTS))
    wanted = f"{rng.choice(_COUNTS[count])} {rng.choice(_SIZES[size])} {drink}{'s' * (count > 1)}"
    aside = rng.choice(_ASIDES).format(rng.randint(2, 9))
    return f"{rng.choice(_OPENINGS)} {wanted}.{aside}", json.dumps({"drink": drink, "size": size, "count": count})
