"""The built-in rewards. Each is a function like a user's own, or a class of settings that is called like one."""
