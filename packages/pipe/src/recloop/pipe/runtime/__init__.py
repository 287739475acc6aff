"""Running pipeline stages."""
