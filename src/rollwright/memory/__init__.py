"""The memory plan, which `train` follows and `check` prints. It is made before any weight is loaded."""
