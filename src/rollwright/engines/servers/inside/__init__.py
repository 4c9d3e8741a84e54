"""Files that run in a server's own environment, where Rollwright is not installed. Nothing here imports them."""
