"""Model export, and inference with an exported model."""
