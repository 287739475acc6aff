"""Device selection, transfers, precision and memory."""
