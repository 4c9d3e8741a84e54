"""Carry the learner's weights to each kind of engine."""
