"""A learner on several ranks: FSDP2, and tensor, expert and context parallelism."""
