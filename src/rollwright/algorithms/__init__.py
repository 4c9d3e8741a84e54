"""Advantages, losses, corrections and mismatch: pure functions with no I/O."""
