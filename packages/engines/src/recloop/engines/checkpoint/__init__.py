"""Engine state by parameter name."""
