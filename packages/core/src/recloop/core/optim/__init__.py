"""One optimizer step: accumulation, precision, clipping and scheduling."""
