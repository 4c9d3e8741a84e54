"""Tell what a value of `model.chat_template` is. The config needs this, so it imports no transformers."""

TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt", ".json")
"""A value that ends in one of these names a file, even if the file is missing."""


def is_jinja(value: str) -> bool:
    return "{{" in value or "{%" in value
