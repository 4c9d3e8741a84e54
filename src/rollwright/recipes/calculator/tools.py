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
