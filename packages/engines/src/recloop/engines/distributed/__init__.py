"""Per-rank step status and its transport."""
