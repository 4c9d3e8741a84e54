"""From a response to a score. Imports no torch."""
