"""Dense models, which map numbers and pooled embeddings to logits."""
