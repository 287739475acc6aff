"""Runs jobs in alternation, compares their times and applies gates. Does not require PyTorch."""

MAX_RATIO = 1.15
"""The default limit on a candidate's time divided by its baseline's."""
DRIFT = 0.05
"""The assumed relative change in machine speed between two results."""
