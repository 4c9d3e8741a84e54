"""From prompts to scored groups: the producer, the ledger and evaluation."""
