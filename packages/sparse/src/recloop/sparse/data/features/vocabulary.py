"""Vocabulary construction: value counts in DuckDB, which spills to disk."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from recloop.core.errors import RunError, UserError
from recloop.sparse.data.duckdb_connection import connect_duckdb
from recloop.sparse.data.features.encoders import IdFeature
from recloop.sparse.data.features.training_columns import TrainingColumns
from recloop.sparse.data.parallel_map import get_worker_count, ordered_map

_MAX_VOCABULARY_BYTES = 2**31 - 1  # Arrow string offsets are 32-bit


class Vocabulary(NamedTuple):
    values: pa.StringArray
    """Sorted by descending frequency, then by value."""
    has_full_coverage: bool
    """Whether no training id is out of vocabulary."""


def concat_vocabularies(table_name: str, arrays: Sequence[pa.Array]) -> pa.StringArray:
    if sum(array.nbytes for array in arrays) > _MAX_VOCABULARY_BYTES:
        raise UserError(
            f"the vocabulary of {table_name!r} exceeds 2 GB; hash the feature with data.hash_rows"
        )
    strings = [array.cast(pa.string()) for array in arrays]
    return pa.concat_arrays([pa.array([], pa.string()), *strings])


def _build_vocabulary(
    connection: duckdb.DuckDBPyConnection,
    columns: TrainingColumns,
    features: Sequence[IdFeature],
    min_count: int,
) -> Vocabulary:
    """Build the vocabulary of one embedding table, from all the `features` that use it."""
    name = features[0].name
    id_count = 0

    def generate_chunk_counts() -> Iterator[pa.RecordBatch]:
        nonlocal id_count
        for feature in features:
            for column in columns.read_training_column(feature.name):
                ids = column.flatten().dictionary_encode() if feature.is_list else column
                id_count += len(ids)
                counts = np.bincount(ids.indices.to_numpy(), minlength=len(ids.dictionary))
                yield pa.record_batch({"value": ids.dictionary, "chunk_count": counts})

    schema = pa.schema({"value": pa.string(), "chunk_count": pa.int64()})
    reader = pa.RecordBatchReader.from_batches(schema, generate_chunk_counts())
    connection.register("chunk_counts", reader)
    query = """
        SELECT value, sum(chunk_count)::BIGINT AS frequency FROM chunk_counts
        GROUP BY value HAVING frequency >= ? ORDER BY frequency DESC, value
    """
    try:
        result = connection.sql(query, params=[min_count]).to_arrow_table()
    except duckdb.Error as error:
        cause = str(error).splitlines()[0]
        raise RunError(f"cannot build the vocabulary of {name!r}: {cause}") from None
    values = concat_vocabularies(name, result["value"].chunks)
    return Vocabulary(values, bool(result["frequency"].to_numpy().sum() == id_count))


def build_vocabularies(
    columns: TrainingColumns, features_by_table: Mapping[str, Sequence[IdFeature]], min_count: int
) -> dict[str, Vocabulary]:
    """Build each table's vocabulary of the values that occur at least `min_count` times."""
    worker_count = get_worker_count()
    query_count = max(min(worker_count // 2, len(features_by_table)), 1)
    # Cores are oversubscribed, since a few large tables usually outlast the others.
    thread_count = min(2 * worker_count // query_count, worker_count)
    thread_state = threading.local()

    def get_input_bytes(table_name: str) -> int:
        features = features_by_table[table_name]
        return sum(columns.get_column_bytes(feature.name) for feature in features)

    with contextlib.ExitStack() as stack:

        def build_for_table(table_name: str) -> Vocabulary:
            # Queries that shared a database would compete for its memory limit.
            if not hasattr(thread_state, "connection"):
                spill_directory = columns.directory / f"spill-{threading.get_ident()}"
                connection = connect_duckdb(spill_directory, thread_count)
                thread_state.connection = stack.enter_context(connection)
            features = features_by_table[table_name]
            return _build_vocabulary(thread_state.connection, columns, features, min_count)

        # Largest first, so that no large table starts last.
        names = sorted(features_by_table, key=get_input_bytes, reverse=True)
        vocabularies = ordered_map(build_for_table, names, query_count, max_pending=len(names))
        return dict(zip(names, vocabularies, strict=True))
