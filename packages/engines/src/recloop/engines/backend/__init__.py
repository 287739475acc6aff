"""One DeepSpeed engine."""
