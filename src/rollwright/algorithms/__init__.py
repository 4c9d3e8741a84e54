"""Advantages, losses and mismatch: pure functions with no I/O."""
