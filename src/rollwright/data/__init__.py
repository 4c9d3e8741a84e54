"""From files and rows to prompts. Imports no torch."""
