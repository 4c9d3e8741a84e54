"""Word problems whose numbers are too large for a small model, and a tool that it learns to work them out with."""

import json
import random

_CONFIG = """\
out = "run"
steps = 24

[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"

[data]
path = "train.jsonl"

[agent]
tools = ["tools.py:calculate"]
max_turns = 3
max_turn_tokens = 48

[reward]
name = "reward.py:score"

[rollout]
prompts_per_step = 4
samples_per_prompt = 8
max_new_tokens = 80

[optim]
lr = 1e-5
schedule = "linear"

[eval]
data = "test.jsonl"
every = 8

[checkpoint]
every = 12
keep = 1
"""

_TOOLS = '''\
"""A tool is a plain function. The model sees its name, its docstring and its arguments."""

import ast
import operator

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression: str) -> float:
    """Work out an expression."""
    return value(ast.parse(expression.strip(), mode="eval").body)


def value(node: ast.AST) -> float:
    """Not `eval`, which would run whatever the model writes."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -value(node.operand)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](value(node.left), value(node.right))
    raise ValueError("use only numbers, brackets and + - * /")
'''

_REWARD = '''\
"""With tools, `response` is the model's last reply, and `conversation` has all the messages."""

import re
from decimal import Decimal
from itertools import takewhile


def score(response: str, conversation: list[dict], label: int) -> dict:
    """1 if the last number in the response is right, and a little more if the calculator gave it."""
    numbers = re.findall(r"-?\\d+(?:\\.\\d+)?", response.replace(",", ""))
    is_right = bool(numbers) and Decimal(numbers[-1]) == label
    # The prompt's worked example has a tool's result too, which is not the model's doing.
    own_turns = takewhile(lambda each: each["role"] != "user", reversed(conversation))
    calculated = any(each["role"] == "tool" and each["content"] == str(label) for each in own_turns)
    return {"score": is_right + 0.25 * calculated, "accuracy": is_right, "calculated": calculated}
'''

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
        "config.toml": _CONFIG,
        "tools.py": _TOOLS,
        "reward.py": _REWARD,
        "train.jsonl": "".join(_row(rng, *pair) for pair in pairs[48:]),
        "test.jsonl": "".join(_row(rng, *pair) for pair in pairs[:48]),
    }


def _row(rng: random.Random, large: int, small: int) -> str:
    """Each begins with a worked example, without which a model this small never writes a call."""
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
