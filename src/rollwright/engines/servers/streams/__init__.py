"""Weights from the learner's GPUs to the servers', without files."""
