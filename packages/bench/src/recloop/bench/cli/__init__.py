"""The `recbench` command. Slow imports are deferred until a subcommand runs."""
