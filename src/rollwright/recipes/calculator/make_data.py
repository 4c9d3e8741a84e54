"""Generate word problems whose numbers are too large for a small model to work out alone."""

import json
import random

_PROBLEMS = (
    ("A shop has {} {things} and buys {} more. How many {things} does it have now?", "+"),
    ("A shop has {} {things} and sells {}. How many {things} does it have now?", "-"),
    ("A shop has {} boxes of {} {things} each. How many {things} does it have?", "*"),
)
_THINGS = ("apples", "books", "coins", "pencils", "stamps", "marbles", "cookies", "shells", "stickers", "cards")


def files() -> dict[str, str]:
    rng = random.Random(0)
    pairs = rng.sample([(large, small) for large in range(500, 1000) for small in range(101, 500)], 1048)
    return {
        "train.jsonl": "".join(_row(rng, *pair) for pair in pairs[48:]),
        "test.jsonl": "".join(_row(rng, *pair) for pair in pairs[:48]),
    }


def _row(rng: random.Random, large: int, small: int) -> str:
    """A prompt begins with a worked example, without which a model this small never writes a call."""
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": "61 + 27"}}}
    question, sign = rng.choice(_PROBLEMS)
    messages = [
        {"role": "user", "content": _PROBLEMS[0][0].format(61, 27, things="pens")},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "88"},
        {"role": "assistant", "content": "88"},
        {"role": "user", "content": question.format(large, small, things=rng.choice(_THINGS))},
    ]
    label = {"+": large + small, "-": large - small, "*": large * small}[sign]
    return json.dumps({"prompt": messages, "label": label}) + "\n"
