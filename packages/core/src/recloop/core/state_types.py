"""Type aliases for nested state."""

from typing import Any

StateDict = dict[str, Any]
"""Nested tensors and plain values, as PyTorch's `state_dict` methods return."""

JsonObject = dict[str, Any]
"""A decoded JSON or TOML object whose schema depends on the caller."""

MetricValues = dict[str, Any]
"""Metrics by name. A value is a number, a list of numbers, or None if it is undefined."""
