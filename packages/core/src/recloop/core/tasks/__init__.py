"""The task interfaces that the training loop calls."""
