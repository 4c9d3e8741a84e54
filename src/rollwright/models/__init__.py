"""The only code that knows transformers' insides."""
