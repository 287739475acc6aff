"""Pickle-free encoding of nested state as JSON and named tensors."""

import collections
from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from recloop.core.checkpoint.dcp_io import StoredTensor
from recloop.core.distributed.sharded_tensor import TensorLike, is_sharded
from recloop.core.errors import UserError
from recloop.core.state_types import StateDict

_SEQUENCE_TYPES = {"tuple": tuple, "set": set, "bytes": bytes}
_MAPPING_TYPES = {"counter": collections.Counter, "pairs": dict}


def encode_state(value: object, tensors: StateDict, path: str = "") -> object:
    """Encode `value` as JSON. Types that JSON lacks become `{"$": tag, "value": ...}`.

    Args:
        value: Tensors, numeric arrays, scalars and strings, nested in built-in containers.
        tensors: Output. Receives each tensor, without a copy, under its path.
        path: The slash-separated path of `value` in the enclosing state.

    Raises:
        UserError: If `value` contains an unsupported type.
    """

    def encode_child(key: object, item: object) -> object:
        name = quote(key, safe="") if isinstance(key, str) else f"[{key}]"
        return encode_state(item, tensors, f"{path}/{name}" if path else name)

    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if is_sharded(value):
        tensors[path] = value
        return {"$": "tensor", "value": path}
    if isinstance(value, Tensor):
        tensors[path] = value.detach().to_dense()
        return {"$": "sparse" if value.is_sparse else "tensor", "value": path}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        tensors[path] = torch.from_numpy(value.copy())
        return {"$": "array", "value": path}
    if isinstance(value, Mapping):
        is_counter = isinstance(value, collections.Counter)
        if not is_counter and all(isinstance(key, str) and key != "$" for key in value):
            return {key: encode_child(key, item) for key, item in value.items()}
        pairs = [[encode_child(key, key), encode_child(key, item)] for key, item in value.items()]
        return {"$": "counter" if is_counter else "pairs", "value": pairs}
    if isinstance(value, list):
        return [encode_child(index, item) for index, item in enumerate(value)]
    for tag, sequence_type in _SEQUENCE_TYPES.items():
        if isinstance(value, sequence_type):
            return {"$": tag, "value": encode_state(list(value), tensors, path)}
    raise UserError(
        f"Cannot save {path} of type {type(value).__name__}: state may contain only tensors, "
        "numeric arrays, numbers, strings and built-in containers."
    )


def decode_state(node: object, tensors: Mapping[str, TensorLike | StoredTensor]) -> Any:
    """Invert `encode_state`. A `StoredTensor` stays lazy, unless it is sparse or an array."""
    if isinstance(node, list):
        return [decode_state(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: decode_state(item, tensors) for key, item in node.items()}
    tag = node["$"]
    value = node["value"]
    if tag in _SEQUENCE_TYPES:
        return _SEQUENCE_TYPES[tag](decode_state(value, tensors))
    if tag in _MAPPING_TYPES:
        return _MAPPING_TYPES[tag](dict(decode_state(value, tensors)))
    tensor = tensors[value]
    if tag == "tensor":
        return tensor
    dense_tensor = tensor.read() if isinstance(tensor, StoredTensor) else cast(Tensor, tensor)
    return dense_tensor.to_sparse(1) if tag == "sparse" else dense_tensor.numpy()
