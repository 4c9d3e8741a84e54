"""Samplers behind the Engine protocol."""
