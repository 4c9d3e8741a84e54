"""Carry the learner's weights to each kind of engine.

`shared` serves the built-in engine in the learner's process. For a pool of engines, `publisher` hands the learner's
ranks a sink from `files`, `cuda_ipc` or `broadcast`, or has them write the adapter. `choice` lists the ways that may
work, and `selftest` finds which of those really do.
"""
