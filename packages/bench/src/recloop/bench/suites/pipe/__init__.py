"""Pipeline parallelism on a language model."""
