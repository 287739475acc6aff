"""Console messages, metric loggers and timers."""
