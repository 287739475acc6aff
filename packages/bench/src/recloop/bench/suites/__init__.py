"""Benchmarks that compare recloop with baseline implementations."""
