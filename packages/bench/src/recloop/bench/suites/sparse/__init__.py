"""The sparse training step and its baselines."""
