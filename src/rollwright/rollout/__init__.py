"""From prompts to scored groups: the producer, the buffer, the ledger and evaluation."""
