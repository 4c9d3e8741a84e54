"""Running things: users' code, child processes, deadlines, signals and tracing."""
