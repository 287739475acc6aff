"""The `recbench run` subcommands."""
