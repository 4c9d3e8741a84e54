"""Learners, engines and rewards as actors. The only code that imports Ray."""
