"""One engine's step, with micro-batches and rollback."""
