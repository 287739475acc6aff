"""The training loop, evaluation and warm starts."""
