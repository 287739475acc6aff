"""Readers for the input formats. They yield chunks in order and never drop a row silently."""
