"""The data model, the errors and the protocols that every other package shares."""
