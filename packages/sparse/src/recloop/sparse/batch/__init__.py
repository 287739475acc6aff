"""The batch types of ranking models."""
