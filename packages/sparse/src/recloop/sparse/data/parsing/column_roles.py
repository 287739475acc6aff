"""Assignment of a role to every column, from the settings, a previous run or inference."""

import dataclasses
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from recloop.core.observability.console import log_warning
from recloop.sparse.data.arrow_strings import match_regex, trim_cells
from recloop.sparse.data.parallel_map import ordered_map
from recloop.sparse.data.parsing.datetime_parser import infer_date_order
from recloop.sparse.data.parsing.role_inference import InferredRole, Role, infer_role
from recloop.sparse.data.settings import DataSettings
from recloop.sparse.data.sources.base import Source

_INDEX_COLUMN_NAME = re.compile(r"(unnamed:_\d+|__index_level_\d+__)?")
_AMBIGUOUS_DATE_PATTERN = r"(^|\D)\d\d?[-/]\d\d?[-/]\d"
_LEGACY_DATETIME_REASON = "dates and times are not used"  # stored by the first release


@dataclasses.dataclass(frozen=True)
class ColumnRoles:
    """The feature columns by role, and the columns that are not features."""

    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    lists: dict[str, str | None] = dataclasses.field(default_factory=dict)
    """Maps each list column to its separator, or to None for a typed list."""
    excluded: dict[str, str] = dataclasses.field(default_factory=dict)
    """Maps each excluded column to the reason."""
    times: tuple[str, ...] = ()
    day_first: bool | None = None
    """The date order of the training data, which is the default for ambiguous later inputs."""

    @property
    def features(self) -> tuple[str, ...]:
        return (*self.numeric, *self.times, *self.categorical, *self.lists)


def _infer_roles(sources: Sequence[Source], names: list[str]) -> dict[str, InferredRole]:
    """Infer each column's role from the first chunk in which it has a value."""
    roles: dict[str, InferredRole] = {}
    for source in sources:
        if len(roles) == len(names):
            break
        for chunk in source.read_chunks(names):
            pending_names = [name for name in names if name not in roles]
            arguments = [(name, chunk.columns[name], str(source)) for name in pending_names]
            results = ordered_map(lambda args: infer_role(*args), arguments)
            for name, role in zip(pending_names, results, strict=True):
                if role is None:
                    continue
                roles[name] = role
                if role.warning:
                    log_warning(role.warning)
            if len(roles) == len(names):
                break
    blank_role = InferredRole("excluded", reason="always blank")
    return {name: roles.get(name, blank_role) for name in names}


def _infer_day_first(sources: Sequence[Source], names: Sequence[str]) -> bool | None:
    """Scan until a date shows its order. In a sorted log, the first day above 12 may come late."""
    if not names:
        return None
    for source in sources:
        for chunk in source.read_chunks(names):
            columns = [
                pc.unique(trim_cells(chunk.columns[name]))
                for name in names
                if pa.types.is_string(chunk.columns[name].type)
            ]
            if not any(match_regex(column, _AMBIGUOUS_DATE_PATTERN).any() for column in columns):
                break
            for column in columns:
                _, day_first = infer_date_order(column)
                if day_first is not None:
                    return day_first
    return None


def _collect_explicit_roles(
    settings: DataSettings, previous_roles: ColumnRoles
) -> dict[str, InferredRole]:
    roles = {
        name: InferredRole("excluded", reason=reason)
        for name, reason in previous_roles.excluded.items()
        if reason == _LEGACY_DATETIME_REASON
    }
    for assigned in (previous_roles, settings):
        roles |= dict.fromkeys(assigned.numeric, InferredRole("numeric"))
        roles |= dict.fromkeys(assigned.times, InferredRole("time"))
        roles |= dict.fromkeys(assigned.categorical, InferredRole("categorical"))
        for name, separator in assigned.lists.items():
            roles[name] = InferredRole("list", separator)
    return roles | dict.fromkeys(settings.ignore, InferredRole("excluded", reason="ignored"))


def assign_roles(
    sources: Sequence[Source], settings: DataSettings, previous_roles: ColumnRoles
) -> ColumnRoles:
    """Assign roles with the precedence `settings`, `previous_roles`, inference.

    Columns are sorted by name, so the result does not depend on a file's column order.
    """
    assigned_columns = settings.get_assigned_columns()
    sources[0].require_columns(assigned_columns)
    source_columns = {name for source in sources for name in source.column_names}
    names = sorted(source_columns.union(assigned_columns) - {*settings.labels, settings.weight})

    roles = _collect_explicit_roles(settings, previous_roles)
    for name in filter(_INDEX_COLUMN_NAME.fullmatch, names):
        roles.setdefault(name, InferredRole("excluded", reason="an unnamed column"))
    roles |= _infer_roles(sources, [name for name in names if name not in roles])
    # Integers in a column that shares an embedding table are ids.
    shared_columns = {*settings.shared, *settings.shared.values()}
    for name in shared_columns.intersection(names).difference(settings.numeric):
        if roles[name].role == "numeric":
            roles[name] = InferredRole("categorical")

    def select_columns(role: Role) -> tuple[str, ...]:
        return tuple(name for name in names if roles[name].role == role)

    day_first = settings.day_first
    if day_first is None:
        date_columns = list(select_columns("time"))
        if settings.valid_by and settings.valid_by not in date_columns:
            date_columns.append(settings.valid_by)
        day_first = _infer_day_first(sources, date_columns)
    return ColumnRoles(
        numeric=select_columns("numeric"),
        categorical=select_columns("categorical"),
        lists={name: roles[name].separator for name in select_columns("list")},
        excluded={name: roles[name].reason for name in select_columns("excluded")},
        times=select_columns("time"),
        day_first=previous_roles.day_first if day_first is None else day_first,
    )
