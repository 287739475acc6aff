"""Column role inference, and parsing of raw cells into one Arrow type per role."""
