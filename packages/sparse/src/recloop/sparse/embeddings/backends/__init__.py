"""The `EmbeddingBackend` interface and its single-process implementations."""
