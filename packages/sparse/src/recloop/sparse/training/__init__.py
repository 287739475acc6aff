"""Training a ranking model from files."""
