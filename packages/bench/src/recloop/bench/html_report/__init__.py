"""HTML reports of training runs and benchmark results."""
