"""The checkpoint format and the run directory."""
