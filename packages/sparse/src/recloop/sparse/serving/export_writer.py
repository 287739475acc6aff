"""Export of a run to a self-contained directory for serving."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from recloop.core.checkpoint.run_directory import CheckpointChoice, PathLike
from recloop.core.errors import UserError
from recloop.core.filesystem.atomic_write import (
    create_directory_atomically,
    delete_directory_atomically,
    write_json,
)
from recloop.core.filesystem.checksums import compute_checksum
from recloop.sparse.models.ranking_model import ClickModel
from recloop.sparse.objectives.base import Objective
from recloop.sparse.objectives.binary import BINARY_OBJECTIVE
from recloop.sparse.serving.export_format import (
    CHECKSUMMED_FILES,
    FEATURES_DIRECTORY,
    FORMAT,
    GRAPH_FILE,
    MANIFEST_FILE,
    MISSING_EXTRA_MESSAGE,
    VERSION,
    WEIGHTS_FILE,
)
from recloop.sparse.training.saved_run import SavedRun

_EXPORT_ENTRIES = {MANIFEST_FILE, GRAPH_FILE, WEIGHTS_FILE, FEATURES_DIRECTORY}
_REQUIRED_MODULES = ("onnx", "onnxscript", "safetensors")


def _validate_output_directory(path: Path) -> None:
    """Raise unless `path` is absent, an empty directory or an earlier export."""
    entries = {entry.name for entry in path.iterdir()} if path.is_dir() else set()
    is_export = MANIFEST_FILE in entries and entries <= _EXPORT_ENTRIES
    if path.is_file() or (entries and not is_export):
        raise UserError(f"{path} is not an export directory and will not be overwritten")


def write_model(
    model: ClickModel,
    dense_feature_count: int,
    output_directory: Path,
    objective: Objective = BINARY_OBJECTIVE,
) -> None:
    """Write the weights and the ONNX graph of `model`, which must be on the CPU."""
    from safetensors.numpy import save_file

    weights_path = output_directory / WEIGHTS_FILE
    graph_path = output_directory / GRAPH_FILE
    arrays = {name: weight.contiguous().numpy() for name, weight in model.state_dict().items()}
    # Importing the ONNX libraries takes a second, so it overlaps with the write.
    with ThreadPoolExecutor(1) as pool:
        save_future = pool.submit(save_file, arrays, weights_path)
        importlib.import_module("onnxscript")
        from recloop.sparse.serving.onnx_export import write_graph
    save_future.result()
    write_graph(model, objective, dense_feature_count, weights_path, graph_path)
    weights_path.chmod(graph_path.stat().st_mode)  # safetensors creates it with mode 0600


def export(
    run: PathLike, out: PathLike, *, checkpoint: CheckpointChoice = None, model: str | None = None
) -> dict[str, Any]:
    """Write the weights, the feature spec and an ONNX graph to a directory that `Scorer` loads.

    Args:
        run: A run directory or one of its checkpoint directories.
        out: The output directory. An earlier export there is replaced.
        checkpoint: `best`, `last` or a step. Defaults to the run's preferred checkpoint.
        model: The `module:Class` of a custom model, which is imported only if named here.

    Returns:
        The checkpoint's `step`, the `model` name and the `labels`.

    Raises:
        UserError: If the `export` extra is not installed, `run` is invalid, `out` holds anything
            but an export, or the model cannot be converted to ONNX.
    """
    if not all(map(importlib.util.find_spec, _REQUIRED_MODULES)):
        raise UserError(MISSING_EXTRA_MESSAGE)
    saved_run = SavedRun.open(run, checkpoint, model=model)
    spec = saved_run.spec
    output_directory = Path(out).resolve()
    _validate_output_directory(output_directory)
    ranking_model, step = saved_run.load_model()
    metadata = {
        "step": step,
        "model": saved_run.settings.model.name,
        "labels": spec.settings.labels,
    }
    with create_directory_atomically(output_directory) as staging_directory:
        objective = saved_run.settings.objective
        write_model(ranking_model, spec.dense_dim, staging_directory, objective)
        spec.save(staging_directory / FEATURES_DIRECTORY)
        checksums = {name: compute_checksum(staging_directory / name) for name in CHECKSUMMED_FILES}
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            **metadata,
            "bags": [{"column": lookup.column, "table": lookup.table} for lookup in spec.lookups],
            "checksums": checksums,
        }
        write_json(staging_directory / MANIFEST_FILE, manifest)
        if output_directory.exists():
            delete_directory_atomically(output_directory)
    return metadata
