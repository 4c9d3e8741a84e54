"""Read and check what the user brought, before any weights are loaded."""
