"""Conversion of raw inputs to a prepared directory: a feature spec and the encoded stores."""

import contextlib
import dataclasses
import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from recloop.core.checkpoint.run_directory import PathLike
from recloop.core.errors import UserError
from recloop.core.filesystem.atomic_write import (
    create_directory_atomically,
    delete_directory_atomically,
    read_versioned_json,
    report_write_errors,
    write_json,
)
from recloop.core.observability.console import log_info
from recloop.sparse.data.dataset.staging import StagedDataset
from recloop.sparse.data.dataset.store_writer import StoreWriter
from recloop.sparse.data.encoded_dataset import Store
from recloop.sparse.data.features.joins import Join, apply_joins, read_joins
from recloop.sparse.data.features.spec import FeatureSpec
from recloop.sparse.data.features.spec_fitting import fit_spec
from recloop.sparse.data.parallel_map import ordered_map
from recloop.sparse.data.parsing.column_roles import ColumnRoles, assign_roles
from recloop.sparse.data.parsing.label_parser import LabelParser
from recloop.sparse.data.parsing.record_batches import (
    GROUP_COLUMN,
    SORT_KEY_COLUMN,
    WEIGHT_COLUMN,
    parse_sources,
)
from recloop.sparse.data.settings import DataSettings
from recloop.sparse.data.sources.base import Source
from recloop.sparse.data.sources.discovery import Files, Input, resolve_inputs
from recloop.sparse.data.sources.format_detection import open_source

FORMAT = "recloop-prepared"
VERSION = 1
_MANIFEST_FILE = "prepared.json"
_MAX_LOGGED_INPUTS = 3


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The inputs of a run. Checksums identify them, so files may be moved but not modified."""

    train: list[Input]
    valid: list[Input]
    checksums: dict[str, list[str]]
    """One checksum per input, under the keys `train`, `valid`, `join 1`, `join 2` and so on."""
    joins: list[list[Input]] = dataclasses.field(default_factory=list)
    """The inputs of each of `DataSettings.join`."""

    @classmethod
    def from_files(cls, train: Files, valid: Files = (), joins: Sequence[Files] = ()) -> "Inputs":
        """Expand directories and globs, and compute the checksums.

        Args:
            train: The training data.
            valid: The validation data.
            joins: The attribute table of each of `DataSettings.join`.

        Raises:
            UserError: If `train` is empty, or a path has no data file.
        """
        groups = {"train": resolve_inputs(train), "valid": resolve_inputs(valid)}
        if not groups["train"]:
            raise UserError("the training data is empty; expected at least one file or table")
        join_inputs = [resolve_inputs(table) for table in joins]
        groups |= {f"join {index}": inputs for index, inputs in enumerate(join_inputs, 1)}
        unique_inputs = list(dict.fromkeys(item for inputs in groups.values() for item in inputs))
        results = ordered_map(Input.compute_checksum, unique_inputs)
        checksum_by_input = dict(zip(unique_inputs, results, strict=True))
        checksums = {
            name: [checksum_by_input[item] for item in inputs] for name, inputs in groups.items()
        }
        return cls(groups["train"], groups["valid"], checksums, join_inputs)


def get_join_inputs(settings: DataSettings, tables: Mapping[str, Files]) -> list[Files]:
    """Return each join's file, or else the entry of `tables` for its key."""
    for join in settings.join:
        if join.file is None and join.key not in tables:
            raise UserError(f"the join on {join.key!r} requires a file or a table")
    return [join.file or tables[join.key] for join in settings.join]


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A feature spec and the memory-mapped stores that it encoded."""

    spec: FeatureSpec
    train: Store
    valid: Store | None
    """None without validation inputs or a validation split."""

    @classmethod
    def open(cls, directory: Path) -> "Prepared":
        """Open a directory that `prepare` wrote.

        Raises:
            UserError: If a file is missing or corrupt, or the format version is unsupported.
        """
        read_versioned_json(directory / _MANIFEST_FILE, FORMAT, VERSION)
        valid = Store.open(directory / "valid") if (directory / "valid").exists() else None
        return cls(FeatureSpec.load(directory / "features"), Store.open(directory / "train"), valid)


def write_store(directory: Path, chunks: Iterable[Store]) -> Store:
    """Concatenate `chunks` in the new `directory`, and return the memory-mapped store."""
    with report_write_errors(directory), StoreWriter(directory) as writer:
        for chunk in chunks:
            writer.append(chunk)
    return Store.open(directory)


def prepare(
    data: Files | Inputs,
    output_directory: PathLike,
    settings: DataSettings,
    *,
    seed: int = 0,
    previous: FeatureSpec | None = None,
    refit: bool = True,
) -> Prepared:
    """Parse `data`, fit a feature spec to its training rows, and encode it on disk.

    Without `previous`, existing output is reused if the input checksums, `settings` and `seed`
    match. Otherwise it is replaced once the new output is complete.

    Args:
        data: Files, directories, globs or pandas, Polars or Arrow tables. `Inputs` may also have
            validation data and in-memory join tables.
        output_directory: Must be absent, empty or the output of an earlier call.
        settings: The column roles, the encoding and the validation split.
        seed: The seed of the random validation split.
        previous: A spec to extend. Its normalization and embedding indices are retained.
        refit: If False, encode with `previous` unchanged.

    Returns:
        The spec, and the training and validation stores.

    Raises:
        UserError: If the settings or the data are invalid, or `output_directory` has other files.
        RunError: If the output cannot be written.
    """
    if isinstance(data, Inputs):
        inputs = data
    else:
        inputs = Inputs.from_files(data, joins=get_join_inputs(settings, {}))
    _validate_settings(settings, inputs)
    directory = Path(output_directory)
    cache_key = {
        "inputs": inputs.checksums,
        "settings": settings.dump_fingerprint(),
        "seed": seed,
        "extends": previous is not None,
    }
    cache_key = json.loads(json.dumps(cache_key))  # comparable with the stored key
    if (directory / _MANIFEST_FILE).exists():
        stored_key = read_versioned_json(directory / _MANIFEST_FILE, FORMAT, VERSION)["key"]
        if stored_key == cache_key and previous is None:
            return Prepared.open(directory)
    elif directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise UserError(f"{directory} is not empty and is not a prepared directory")
    with create_directory_atomically(directory) as temporary_directory:
        _build_dataset(inputs, temporary_directory, settings, seed, previous, refit)
        manifest = {"format": FORMAT, "version": VERSION, "key": cache_key}
        write_json(temporary_directory / _MANIFEST_FILE, manifest)
        if directory.exists():
            delete_directory_atomically(directory)
    return Prepared.open(directory)


def _validate_settings(settings: DataSettings, inputs: Inputs) -> None:
    if not settings.labels:
        raise UserError("data.label is not set; pass --label, or --format criteo or libsvm")
    if inputs.valid and (settings.valid_share or settings.valid_by):
        raise UserError("pass validation files or set data.valid_share or data.valid_by, not both")
    if settings.valid_by and not settings.valid_share:
        raise UserError(
            f"data.valid_by={settings.valid_by!r} requires data.valid_share > 0, "
            f"got {settings.valid_share}"
        )


def _open_training_sources(
    inputs: Inputs, settings: DataSettings, previous_roles: ColumnRoles
) -> tuple[list[Source], tuple[Join, ...]]:
    expected_columns = (
        *settings.get_assigned_columns(),
        *(join.key for join in settings.join),
        *previous_roles.features,
    )
    first = open_source(
        inputs.train[0], settings, expected_columns, training_columns=previous_roles.features
    )
    others = [
        open_source(source_input, settings, expected_columns, training_columns=first.column_names)
        for source_input in inputs.train[1:]
    ]
    joins = read_joins(inputs.joins, settings, first)
    sources = [apply_joins(first, joins, require_match=True)]
    sources += [apply_joins(source, joins) for source in others]
    return sources, joins


def _drop_stale_table_settings(
    settings: DataSettings, previous: DataSettings, roles: ColumnRoles
) -> DataSettings:
    """Drop the entries carried over from `previous` whose columns are no longer id features."""
    id_columns = {*roles.categorical, *roles.lists}
    shared = {
        name: owner
        for name, owner in settings.shared.items()
        if {name, owner} <= id_columns or previous.shared.get(name) != owner
    }
    hash_rows = settings.hash_rows
    if isinstance(hash_rows, dict) and isinstance(previous.hash_rows, dict):
        retained_names = id_columns | (hash_rows.keys() - previous.hash_rows.keys())
        hash_rows = {name: rows for name, rows in hash_rows.items() if name in retained_names}
    return settings.model_copy(update={"shared": shared, "hash_rows": hash_rows})


def _validate_table_names(settings: DataSettings, roles: ColumnRoles) -> None:
    hashed_names = set(settings.hash_rows) if isinstance(settings.hash_rows, dict) else set()
    sharing_names = set(settings.shared)
    owner_names = set(settings.shared.values())
    valid_names = {*roles.categorical, *roles.lists, *roles.excluded}
    for field, names in {"hash_rows": hashed_names, "shared": sharing_names | owner_names}.items():
        if unknown_names := names - valid_names:
            raise UserError(
                f"data.{field} names {min(unknown_names)!r}, "
                "which is not a categorical or list column"
            )
    if excluded_owners := owner_names & roles.excluded.keys():
        raise UserError(
            f"data.shared names {min(excluded_owners)!r}, which is excluded and has no table"
        )
    if conflicts := hashed_names & sharing_names:
        name = min(conflicts)
        raise UserError(
            f"data.hash_rows names {name!r}, which shares the table of {settings.shared[name]!r}; "
            "set hash_rows for that column"
        )


def _build_dataset(
    inputs: Inputs,
    output_directory: Path,
    settings: DataSettings,
    seed: int,
    previous: FeatureSpec | None,
    refit: bool,
) -> None:
    input_names = ", ".join(map(str, inputs.train[:_MAX_LOGGED_INPUTS]))
    if len(inputs.train) > _MAX_LOGGED_INPUTS:
        input_names += " ..."
    log_info(f"preparing {input_names}")

    frozen_spec = None if refit else previous
    previous_roles = previous.roles if previous else ColumnRoles()
    sources, joins = _open_training_sources(inputs, settings, previous_roles)
    roles = previous_roles
    if frozen_spec is None:
        roles = assign_roles(sources, settings, previous_roles)
        if previous is not None:
            settings = _drop_stale_table_settings(settings, previous.settings, roles)
        _validate_table_names(settings, roles)
    label_parsers = {name: LabelParser(*settings.get_label_rule(name)) for name in settings.labels}
    optional_columns = {
        WEIGHT_COLUMN: settings.weight,
        GROUP_COLUMN: settings.group,
        SORT_KEY_COLUMN: settings.valid_by,
    }
    auxiliary_columns = {key: name for key, name in optional_columns.items() if name is not None}
    for source in sources:
        source.require_columns([*roles.features, *label_parsers, *auxiliary_columns.values()])

    tables = parse_sources(
        sources, roles, settings, label_parsers, auxiliary_columns, merge_chunks=True
    )
    staged = StagedDataset(output_directory / "staged", tables, settings, seed)
    spec = frozen_spec or fit_spec(staged, roles, settings, label_parsers, joins, previous)
    spec.save(output_directory / "features")
    if inputs.valid:
        write_store(
            output_directory / "valid",
            spec.read_encoded_chunks(inputs.valid, spec.create_label_parsers()),
        )
    _encode_staged_dataset(staged, spec, output_directory)
    shutil.rmtree(staged.directory)


def _encode_staged_dataset(
    staged: StagedDataset, spec: FeatureSpec, output_directory: Path
) -> None:
    def encode_batch(index: int) -> list[Store]:
        chunk = spec.encode_table(staged.files.pop_batch(index))
        if not staged.validation_row_count:
            return [chunk]
        mask = staged.get_training_mask(index)
        return [chunk.filter_rows(mask), chunk.filter_rows(~mask)]

    spec.initialize_encoders()
    splits = ("train", "valid") if staged.validation_row_count else ("train",)
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(StoreWriter(output_directory / split)) for split in splits]
        for chunks in ordered_map(encode_batch, range(len(staged.files.row_counts))):
            for writer, chunk in zip(writers, chunks, strict=True):
                writer.append(chunk)
