"""A ticket is right if the till takes it, and charges what the customer paid."""

import json

DRINKS = {"latte": 383, "tea": 241, "mocha": 419, "espresso": 263, "cappuccino": 367, "lemonade": 311}
SURCHARGES = {"S": 0, "M": 44, "L": 90}


def price(ticket: str) -> int | None:
    """The amount in cents, or None if the till would refuse the ticket."""
    try:
        order = json.loads(ticket)
        is_whole = order.keys() == {"drink", "size", "count"} and type(order["count"]) is int
        return order["count"] * (DRINKS[order["drink"]] + SURCHARGES[order["size"]]) if is_whole else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def score(response: str, cents: int) -> float:
    return float(price(response) == cents)
