"""Evaluation and prediction with a trained run."""
