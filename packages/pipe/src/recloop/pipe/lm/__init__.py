"""A Transformer language model and its corpus."""
