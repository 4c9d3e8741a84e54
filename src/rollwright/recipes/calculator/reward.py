"""With tools, `response` is the model's last reply, and `conversation` has all the messages."""

import re
from decimal import Decimal
from itertools import takewhile


def score(response: str, conversation: list[dict], label: int) -> dict:
    """1 if the last number in the response is right, and a little more if the calculator gave it."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", response.replace(",", ""))
    is_right = bool(numbers) and Decimal(numbers[-1]) == label
    # The prompt's worked example has a tool's result too, which is not the model's doing.
    own_turns = takewhile(lambda each: each["role"] != "user", reversed(conversation))
    calculated = any(each["role"] == "tool" and each["content"] == str(label) for each in own_turns)
    return {"score": is_right + 0.25 * calculated, "accuracy": is_right, "calculated": calculated}
