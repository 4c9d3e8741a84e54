"""How one rollout is made."""
