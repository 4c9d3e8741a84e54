"""Environments of the verifiers library. Only `program.py` runs in the run's own process."""
