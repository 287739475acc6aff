"""Fitting of a feature spec to the training rows. Validation rows never contribute."""

import dataclasses
from collections.abc import Sequence

from recloop.core.errors import UserError
from recloop.core.observability.console import log_warning
from recloop.sparse.data.features.encoders import OOV_INDEX, IdFeature, NumberFeature
from recloop.sparse.data.features.joins import Join
from recloop.sparse.data.features.spec import FeatureSpec
from recloop.sparse.data.features.training_columns import TrainingColumns
from recloop.sparse.data.features.vocabulary import build_vocabularies, concat_vocabularies
from recloop.sparse.data.parallel_map import ordered_map
from recloop.sparse.data.parsing.column_roles import ColumnRoles
from recloop.sparse.data.parsing.label_parser import LabelParsers
from recloop.sparse.data.parsing.record_batches import WEIGHT_COLUMN
from recloop.sparse.data.parsing.role_inference import ROW_ID_REASON
from recloop.sparse.data.settings import DataSettings

_CONSTANT_REASON = "constant"


def _is_unique_in_first_chunk(columns: TrainingColumns, feature: IdFeature, label: str) -> bool:
    # Id chunks are merged according to the thread count. Label chunks are never merged.
    row_count = len(next(columns.read_training_column(label)))
    ids = next(columns.read_training_column(feature.name))[:row_count]
    return not feature.is_list and len(ids.unique()) == len(ids)


def _require_both_classes(columns: TrainingColumns, label: str) -> None:
    classes: set[float] = set()
    for chunk in columns.read_training_column(label):
        classes.update(chunk.unique().to_pylist())
    if len(classes) < 2:
        class_name = "positive" if 1 in classes else "negative"
        raise UserError(
            f"label {label!r} is {class_name} in every training row; both classes are required"
        )


def _warn_if_separator_unused(columns: TrainingColumns, name: str, separator: str) -> None:
    for chunk in columns.read_training_column(name):
        if chunk.value_lengths().to_numpy().max(initial=0) > 1:
            return
    log_warning(f"no cell of {name!r} has two values separated by {separator!r}")


def _compute_mean_weight(columns: TrainingColumns, name: str) -> float:
    chunks = columns.read_training_column(WEIGHT_COLUMN)
    weight_sum = sum(float(chunk.to_numpy().sum()) for chunk in chunks)
    if weight_sum == 0:
        raise UserError(f"weight {name!r} is 0 in every training row; at least one must be above 0")
    return weight_sum / columns.training_row_count


def _fit_numeric_features(
    columns: TrainingColumns, roles: ColumnRoles, bins: int, previous: Sequence[NumberFeature]
) -> list[NumberFeature]:
    previous_by_name = {feature.name: feature for feature in previous}

    def fit_feature(name: str) -> NumberFeature:
        chunks = (chunk.to_numpy() for chunk in columns.read_training_column(name))
        new = NumberFeature.fit(name, chunks, bins, is_time=name in roles.times)
        old = previous_by_name.get(name)
        if old is None or old.is_time != new.is_time:
            return new
        if new.low == new.high:
            return old
        return dataclasses.replace(old, low=min(old.low, new.low), high=max(old.high, new.high))

    return list(ordered_map(fit_feature, sorted([*roles.numeric, *roles.times])))


def _fit_id_features(
    columns: TrainingColumns,
    roles: ColumnRoles,
    settings: DataSettings,
    previous: Sequence[IdFeature],
) -> tuple[list[IdFeature], dict[str, str]]:
    """Return the fitted features, and the reason for each excluded column."""
    features = [
        IdFeature(
            name,
            hash_rows=settings.get_hash_rows(settings.shared.get(name, name)),
            is_list=name in roles.lists,
            separator=roles.lists.get(name),
            shared_table=settings.shared.get(name),
        )
        for name in (*roles.categorical, *roles.lists)
    ]
    features_by_table = {
        owner.name: [feature for feature in features if feature.lookup_table == owner.name]
        for owner in features
        if not (owner.shared_table or owner.hash_rows)
    }
    vocabularies = build_vocabularies(columns, features_by_table, settings.min_count)

    previous_by_name = {feature.name: feature for feature in previous}
    values_by_table = {}
    excluded_tables = {}
    for table_name, table_features in features_by_table.items():
        values, has_full_coverage = vocabularies[table_name]
        old = previous_by_name.get(table_name)
        if old is not None:
            if old.vocabulary is not None:
                new_values = values.filter(old.encode(values) == OOV_INDEX)
                values = concat_vocabularies(table_name, [old.vocabulary, new_values])
        elif len(values) == 0:
            if _is_unique_in_first_chunk(columns, table_features[0], settings.labels[0]):
                reason = ROW_ID_REASON
            else:
                reason = f"no value is in {settings.min_count} rows (data.min_count)"
            excluded_tables[table_name] = reason
        elif len(values) == 1 and has_full_coverage and not table_features[-1].is_list:
            excluded_tables[table_name] = _CONSTANT_REASON
        values_by_table[table_name] = values

    fitted_features = []
    excluded_columns = {}
    for feature in features:
        if feature.lookup_table in excluded_tables:
            excluded_columns[feature.name] = excluded_tables[feature.lookup_table]
        else:
            vocabulary = values_by_table.get(feature.lookup_table)
            fitted_features.append(dataclasses.replace(feature, vocabulary=vocabulary))
    return fitted_features, excluded_columns


def fit_spec(
    columns: TrainingColumns,
    roles: ColumnRoles,
    settings: DataSettings,
    label_parsers: LabelParsers,
    joins: Sequence[Join],
    previous: FeatureSpec | None,
) -> FeatureSpec:
    """Fit the vocabularies, the normalization statistics and the bucket edges.

    Args:
        columns: The parsed training rows.
        roles: The candidate features. Constant ones and those with an empty vocabulary are dropped.
        settings: The encoding settings.
        label_parsers: The parsers that parsed the labels, and recorded their negative values.
        joins: The attribute tables. The spec retains the attributes that it uses.
        previous: A spec to extend. Its features retain their normalization and embedding indices;
            new values are appended to the vocabularies, and clipping ranges are widened.

    Raises:
        UserError: If a label has one class, all weights are 0, or no feature remains.
    """
    for name in label_parsers:
        _require_both_classes(columns, name)
    for name, separator in settings.lists.items():
        _warn_if_separator_unused(columns, name, separator)

    excluded = dict(roles.excluded)
    numeric_features = []
    previous_numeric = previous.numeric_features if previous else ()
    for feature in _fit_numeric_features(columns, roles, settings.bins, previous_numeric):
        if feature.is_constant:
            excluded[feature.name] = _CONSTANT_REASON
        else:
            numeric_features.append(feature)
    previous_ids = previous.ids if previous else ()
    id_features, excluded_ids = _fit_id_features(columns, roles, settings, previous_ids)
    excluded |= excluded_ids
    if not numeric_features and not id_features:
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(excluded.items())[:5])
        raise UserError(f"no column is usable as a feature. {reasons}".strip())

    used_columns = {name for name in roles.features if name not in excluded}
    used_columns.update(label_parsers)
    used_columns.update(name for name in (settings.weight, settings.group) if name)
    used_columns.update(join.key for join in joins)
    return FeatureSpec(
        settings=settings,
        numeric_features=tuple(numeric_features),
        ids=tuple(id_features),
        left_out=excluded,
        negative_labels={
            name: sorted(parser.negative_values) for name, parser in label_parsers.items()
        },
        joins=tuple(join.select_attributes(used_columns) for join in joins),
        mean_weight=_compute_mean_weight(columns, settings.weight) if settings.weight else 1.0,
        day_first=roles.day_first,
    )
