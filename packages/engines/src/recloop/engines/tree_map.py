"""Mapping a function over nested containers without mutating them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

ARRAY_TYPES = (Tensor, np.ndarray)
_SCALAR_TYPES = (str, bytes, int, float, np.generic, type(None))


def _is_column(sequence: Sequence[Any]) -> bool:
    """Return whether `sequence` has one item per example, rather than one per field."""
    if not sequence or hasattr(sequence, "_fields"):
        return False
    if all(isinstance(item, _SCALAR_TYPES) for item in sequence):
        return True
    if not isinstance(sequence, list):
        return False
    if not all(isinstance(item, ARRAY_TYPES) and item.ndim for item in sequence):
        return False
    # Unpadded sequences differ in length and in nothing else.
    is_homogeneous = len({(item.dtype, item.shape[1:]) for item in sequence}) == 1
    return is_homogeneous and len(set(map(len, sequence))) > 1


def map_leaves(
    function: Callable[[Any], object],
    node: object,
    columns_are_leaves: bool = False,
    is_root: bool = True,
) -> Any:
    """Apply `function` to the leaves of nested lists, tuples, mappings and dataclasses.

    Args:
        function: Called once per leaf.
        node: The nested value.
        columns_are_leaves: Pass a sequence with one item per example to `function` as one leaf.
        is_root: False in recursive calls. A list of arrays at the root is a list of fields.

    Returns:
        New containers of the same types.
    """
    if isinstance(node, ARRAY_TYPES):
        return function(node)
    if isinstance(node, list | tuple):
        is_column = columns_are_leaves and _is_column(node)
        if is_column and not (is_root and isinstance(node[0], ARRAY_TYPES)):
            return function(node)
        items = [map_leaves(function, item, columns_are_leaves, False) for item in node]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    if isinstance(node, Mapping):
        mapping = copy.copy(node) if isinstance(node, MutableMapping) else {}
        for key, item in node.items():
            mapping[key] = map_leaves(function, item, columns_are_leaves, False)
        return mapping
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        instance = copy.copy(node)
        for field in dataclasses.fields(node):
            value = map_leaves(function, getattr(node, field.name), columns_are_leaves, False)
            object.__setattr__(instance, field.name, value)
        return instance
    return function(node)
