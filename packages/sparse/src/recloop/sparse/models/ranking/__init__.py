"""The built-in ranking architectures."""
