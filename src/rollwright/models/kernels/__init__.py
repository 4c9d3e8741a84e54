"""Operators that replace transformers' own on some devices."""
