"""Inference with an exported model on ONNX Runtime. This module must not import PyTorch."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from recloop.core.errors import UserError
from recloop.core.filesystem.atomic_write import read_versioned_json
from recloop.core.filesystem.checksums import verify_checksum
from recloop.sparse.data.encoded_dataset import Examples
from recloop.sparse.data.features.record_encoder import RecordEncoder
from recloop.sparse.data.features.spec import FeatureSpec
from recloop.sparse.data.sources.discovery import Files
from recloop.sparse.serving.export_format import (
    CHECKSUMMED_FILES,
    FEATURES_DIRECTORY,
    FORMAT,
    GRAPH_FILE,
    INPUT_NAMES,
    MANIFEST_FILE,
    MISSING_EXTRA_MESSAGE,
    OUTPUT_NAME,
    VERSION,
)

_BATCH_SIZE = 512


class Scorer:
    """Scores raw records or tables with an exported model. It is thread-safe.

    Args:
        folder: The directory that `export` wrote.
        threads: The number of intra-op threads of ONNX Runtime.

    Attributes:
        spec: The feature spec that encodes the inputs.
        labels: The label names, in the order of the scores.

    Raises:
        UserError: If ONNX Runtime is not installed, or `folder` is not a valid export.
    """

    def __init__(self, folder: str | os.PathLike[str], *, threads: int = 1) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise UserError(MISSING_EXTRA_MESSAGE) from None
        directory = Path(folder)
        manifest = read_versioned_json(directory / MANIFEST_FILE, FORMAT, VERSION)
        for file_name in CHECKSUMMED_FILES:
            verify_checksum(directory / file_name, manifest["checksums"])
        self.spec = FeatureSpec.load(directory / FEATURES_DIRECTORY)
        self.labels = self.spec.settings.labels
        self._encode_record = RecordEncoder(self.spec)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(
            directory / GRAPH_FILE, options, ["CPUExecutionProvider"]
        )
        self._warm_up()

    def _warm_up(self) -> None:
        """Load the kernels and build the vocabulary indexes before the first request."""
        join_keys = [join.key for join in self.spec.joins]
        self.score_record(dict.fromkeys([*self.spec.roles.features, *join_keys]))

    def _run_graph(self, examples: Examples) -> NDArray[np.float32]:
        inputs = dict(zip(INPUT_NAMES, examples[:3], strict=True))
        return self._session.run([OUTPUT_NAME], inputs)[0]

    def score_record(self, record: Mapping[str, object]) -> float | list[float]:
        """Return the predicted probability for one record, or a list with one for each label.

        Args:
            record: Raw values by column name, as text or Python values. None is a missing value.

        Raises:
            UserError: If a column that the model uses is absent or cannot be parsed.
        """
        return self._run_graph(self._encode_record(record))[0].tolist()

    def score(self, data: Files) -> NDArray[np.float32]:
        """Return the predicted probabilities of N rows, of shape [N], or [N, L] for L labels.

        Args:
            data: Files or tables. They need no label column.

        Raises:
            UserError: If a column that the model uses is absent or cannot be parsed.
        """
        scores = [
            self._run_graph(examples)
            for chunk in self.spec.read_encoded_chunks(data, labels=None)
            for examples in chunk.iterate_batches(_BATCH_SIZE)
        ]
        return np.concatenate(scores)
