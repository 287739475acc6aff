"""Conversion of a ranking model to an ONNX graph that reads its tables as external data.

The tables stay in the safetensors file, so they may exceed the 2 GB limit of a protobuf.
"""

import dataclasses
import itertools
import json
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from recloop.core.errors import UserError
from recloop.sparse.embeddings.tables import Table
from recloop.sparse.models.layers.elementwise import squeeze_logits
from recloop.sparse.models.ranking_model import ClickModel
from recloop.sparse.objectives.base import Objective
from recloop.sparse.serving.export_format import INPUT_NAMES, OUTPUT_NAME

_OPSET_VERSION = 18
_FLOAT32_BYTES = 4
_HEADER_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header
# Sizes of the example inputs. `torch.export` would specialize a dimension of size 0 or 1.
_EXAMPLE_BATCH_SIZE = 3
_EXAMPLE_ROW_COUNT = 7


@dataclasses.dataclass
class _TableGroup:
    """Tables of one embedding dimension that are contiguous in the file, viewed as one matrix."""

    embedding_dim: int
    byte_offset: int
    row_count: int = 0
    row_offsets: dict[str, int] = dataclasses.field(default_factory=dict)
    """The first row of each table, by name."""

    @property
    def byte_count(self) -> int:
        return _FLOAT32_BYTES * self.embedding_dim * self.row_count


def _group_tables(weights_path: Path, tables: Mapping[str, Table]) -> list[_TableGroup]:
    with weights_path.open("rb") as file:
        header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_length))
        data_offset = file.tell()
    byte_offsets = {
        name: data_offset + header[f"tables.{name}.weight"]["data_offsets"][0] for name in tables
    }
    groups: list[_TableGroup] = []
    for name in sorted(tables, key=byte_offsets.__getitem__):
        table = tables[name]
        extends_last_group = (
            groups
            and groups[-1].embedding_dim == table.width
            and groups[-1].byte_offset + groups[-1].byte_count == byte_offsets[name]
        )
        if not extends_last_group:
            groups.append(_TableGroup(table.width, byte_offsets[name]))
        group = groups[-1]
        group.row_offsets[name] = group.row_count
        group.row_count += table.rows
    return groups


def _split_consecutive(indices: Sequence[int]) -> list[slice]:
    """Split ascending `indices` into slices of consecutive values."""
    slices = []
    for _, pairs in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        values = [index for _, index in pairs]
        slices.append(slice(values[0], values[-1] + 1))
    return slices


class _ExportModule(nn.Module):
    """The model with its table groups as inputs, pooled by one gather and one scatter each."""

    def __init__(
        self,
        dense: nn.Module,
        objective: Objective,
        tables: Sequence[Table],
        groups: Sequence[_TableGroup],
    ) -> None:
        super().__init__()
        self.dense = dense
        self._objective = objective
        self._tables = tables
        self._groups = groups

    def forward(
        self, dense_features: Tensor, ids: Tensor, offsets: Tensor, *group_weights: Tensor
    ) -> Tensor:
        if group_weights:
            pooled = self._pool_embeddings(dense_features.shape[0], ids, offsets, group_weights)
        else:
            pooled = dense_features[:, :0]
        return self._objective.transform_output(squeeze_logits(self.dense(dense_features, pooled)))

    def _pool_embeddings(
        self, batch_size: int, ids: Tensor, offsets: Tensor, group_weights: Sequence[Tensor]
    ) -> Tensor:
        """Return the pooled embeddings, of shape [batch_size, sum(embedding_dim)]."""
        tables = self._tables
        feature_count = len(tables)
        bag_ends = offsets[1:]
        # The bag index of an id is the number of bags that end at or before it.
        end_counts = ids.new_zeros(ids.shape[0] + 1)
        end_counts = end_counts.scatter_add(0, bag_ends, torch.ones_like(bag_ends))
        bag_indices = end_counts.cumsum(0)[:-1]
        feature_by_bag = torch.arange(feature_count)[:, None].expand(-1, batch_size).flatten()
        feature_indices = feature_by_bag[bag_indices]
        lengths = (bag_ends - offsets[:-1]).clamp(min=1).view(feature_count, batch_size, 1).float()
        is_mean = torch.tensor([table.pooling == "mean" for table in tables])[:, None, None]
        divisors = torch.where(is_mean, lengths, 1.0)

        outputs_by_first_feature = {}
        for group, weight in zip(self._groups, group_weights, strict=True):
            embedding_dim = group.embedding_dim
            table_offsets = torch.tensor(
                [group.row_offsets.get(table.name, -1) for table in tables]
            )
            row_offsets = table_offsets[feature_indices]
            # The ids of other groups read row 0, into bags that are discarded below.
            rows = weight.index_select(0, torch.where(row_offsets < 0, 0, row_offsets + ids))
            sums = rows.new_zeros(feature_count * batch_size, embedding_dim)
            sums = sums.scatter_add(0, bag_indices[:, None].expand(-1, embedding_dim), rows)
            pooled = (sums.view(feature_count, batch_size, embedding_dim) / divisors).transpose(
                0, 1
            )
            group_features = [
                index for index, table in enumerate(tables) if table.name in group.row_offsets
            ]
            for features in _split_consecutive(group_features):
                outputs_by_first_feature[features.start] = pooled[:, features].flatten(1)
        outputs = [outputs_by_first_feature[index] for index in sorted(outputs_by_first_feature)]
        return torch.cat(outputs, dim=1)


def _create_example_inputs(
    dense_feature_count: int, sparse_feature_count: int, groups: Sequence[_TableGroup]
) -> tuple[Tensor, ...]:
    bag_count = _EXAMPLE_BATCH_SIZE * max(sparse_feature_count, 1)
    return (
        torch.zeros(_EXAMPLE_BATCH_SIZE, dense_feature_count),
        torch.zeros(bag_count + 2).long(),
        torch.arange(bag_count + 1),
        *(torch.zeros(_EXAMPLE_ROW_COUNT, group.embedding_dim) for group in groups),
    )


def _trace_module(
    module: nn.Module, example_inputs: tuple[Tensor, ...], group_names: Sequence[str]
) -> onnx.ModelProto:
    """Export `module` with a dynamic first dimension for each input."""
    dynamic_first_dim = {0: torch.export.Dim.AUTO}
    dynamic_shapes: list[object] = [dynamic_first_dim] * len(INPUT_NAMES)
    if group_names:
        dynamic_shapes.append((dynamic_first_dim,) * len(group_names))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                example_inputs,
                input_names=[*INPUT_NAMES, *group_names],
                output_names=[OUTPUT_NAME],
                dynamic_shapes=tuple(dynamic_shapes),
                opset_version=_OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).splitlines()[0]
        raise UserError(f"cannot convert the model to ONNX: {cause}") from error
    assert program is not None
    return program.model_proto


def _add_external_initializer(
    graph: onnx.GraphProto, name: str, group: _TableGroup, weights_path: Path
) -> None:
    tensor = graph.initializer.add(name=name, dims=[group.row_count, group.embedding_dim])
    tensor.data_type = onnx.TensorProto.FLOAT
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=weights_path.name)
    tensor.external_data.add(key="offset", value=str(group.byte_offset))
    tensor.external_data.add(key="length", value=str(group.byte_count))


def write_graph(
    model: ClickModel,
    objective: Objective,
    dense_feature_count: int,
    weights_path: Path,
    output_path: Path,
) -> None:
    """Write the ONNX graph of `model`.

    Args:
        model: The model, on the CPU.
        objective: Provides the transform from logits to scores.
        dense_feature_count: The number of columns of the input `numbers`.
        weights_path: The model's safetensors file, in the directory of `output_path`.
        output_path: The ONNX file to write.

    Raises:
        UserError: If the model cannot be converted.
    """
    tables = model.tables.tables if model.tables else ()
    groups = _group_tables(weights_path, model.tables.tables_by_name) if model.tables else []
    group_names = [f"tables_{index}" for index in range(len(groups))]
    module = _ExportModule(model.dense, objective, tables, groups).eval()
    example_inputs = _create_example_inputs(dense_feature_count, len(tables), groups)
    proto = _trace_module(module, example_inputs, group_names)

    del proto.graph.input[len(INPUT_NAMES) :]  # the table groups become initializers
    for name, group in zip(group_names, groups, strict=True):
        _add_external_initializer(proto.graph, name, group, weights_path)
    for node in proto.graph.node:
        node.ClearField("metadata_props")  # holds stack traces with local paths
    output_path.write_bytes(proto.SerializeToString())
