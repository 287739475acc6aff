"""Settings for input formats, column roles, feature encoding and the validation split."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from recloop.core.settings import Settings

_CRITEO_NUMERIC_COLUMNS = tuple(f"i{index}" for index in range(1, 14))
_CRITEO_CATEGORICAL_COLUMNS = tuple(f"c{index}" for index in range(1, 27))
_ROLE_FIELDS = ("numeric", "times", "categorical", "lists", "ignore")


def normalize_column_name(name: str) -> str:
    """Case-fold `name` and replace whitespace with underscores: `User ID` becomes `user_id`."""
    return "_".join(name.split()).casefold()


def _parse_separator(separator: str) -> str:
    if separator in ("\\t", "tab"):
        return "\t"
    if not 1 <= len(separator.encode()) <= 4 or set(separator) & set('"\r\n'):
        raise ValueError(
            f"a separator must be 1 to 4 bytes without quotes or line breaks, got {separator!r}"
        )
    return separator


def _find_duplicate(names: Sequence[str]) -> str | None:
    return next((name for name in names if names.count(name) > 1), None)


Column = Annotated[str, AfterValidator(normalize_column_name)]
Separator = Annotated[str, AfterValidator(_parse_separator)]
HashRows = Annotated[int, Field(ge=1, lt=2**31)]


class JoinSettings(Settings):
    """A left join that adds the columns of an attribute table to every row."""

    file: Path | None = None
    """The attribute table. Unset for a table that is passed from Python."""
    key: Column
    """The join key column of the training data."""
    file_key: Column | None = None
    """The join key column of the attribute table. Defaults to `key`."""
    columns: tuple[Column, ...] = ()
    """Column names for an attribute file without a header."""


class DataSettings(Settings):
    """How input files are parsed, encoded and split.

    Column names are normalized: `User ID` and `user_id` name the same column.
    """

    format: Literal["auto", "criteo", "libsvm"] = "auto"
    """`auto` detects the format from the contents. `criteo` and `libsvm` default the label to
    `label`, and `criteo` also sets the column names and roles."""
    columns: tuple[Column, ...] = ()
    """Column names for delimited text without a header."""
    separator: Separator | None = None
    """The field delimiter: 1 to 4 bytes, or `tab`. Detected by default."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, `.` or `,`. Detected by default."""
    day_first: bool | None = None
    """Whether the day precedes the month in dates like 3/4/2024. Detected by default."""
    join: tuple[JoinSettings, ...] = ()
    """Attribute tables to left-join, in order. Each has `file` and `key`, and optionally `file_key`
    and `columns`."""
    label: Column | tuple[Column, ...] | None = None
    """The label column, or several."""
    positive: tuple[str, ...] | dict[Column, tuple[str, ...]] = ()
    """Case-insensitive label values of the positive class, for all labels or by label name."""
    threshold: float | dict[Column, float] | None = None
    """The minimum label value of the positive class, for all labels or by label name."""
    weight: Column | None = None
    """The column of sample weights for the loss and the metrics."""
    group: Column | None = None
    """The group column for grouped AUC. It may also be a feature."""
    numeric: tuple[Column, ...] = ()
    """Numeric (dense) feature columns. Columns without a role have it inferred."""
    times: tuple[Column, ...] = ()
    """Date or timestamp feature columns."""
    categorical: tuple[Column, ...] = ()
    """Categorical (one-hot) feature columns."""
    lists: dict[Column, Separator] = Field(default_factory=dict)
    """Maps each list (multi-hot) feature column to the separator between its values."""
    ignore: tuple[Column, ...] = ()
    """Columns to exclude from the features."""
    shared: dict[Column, Column] = Field(default_factory=dict)
    """Maps a column to the column whose vocabulary and embedding table it shares."""
    bins: int = Field(32, ge=0, le=1024)
    """The approximate number of quantile buckets per numeric feature, each with an embedding.
    0 disables bucketization."""
    min_count: PositiveInt = 5
    """The minimum training frequency of a vocabulary entry. Rarer values share the
    out-of-vocabulary embedding."""
    hash_rows: HashRows | dict[Column, HashRows] | None = None
    """The number of hash buckets that replace the vocabulary, for all id features or by name."""
    valid_share: float | None = Field(None, ge=0, lt=1)
    """The fraction of rows to split off for validation. `train` defaults it to 0.1 if early
    stopping or `valid_by` needs a split, and otherwise to 0."""
    valid_max_rows: PositiveInt = 200_000
    """The maximum number of rows in the validation split."""
    valid_by: Column | None = None
    """Validate on the rows with the latest values of this column, instead of on random rows."""

    @model_validator(mode="before")
    @classmethod
    def _apply_format_defaults(cls, values: object) -> object:
        if not isinstance(values, Mapping) or values.get("format") not in ("criteo", "libsvm"):
            return values
        label = values.get("label") or "label"
        result = {**values, "label": label}
        if values["format"] == "libsvm":
            return result
        result["columns"] = values.get("columns") or (
            label,
            *_CRITEO_NUMERIC_COLUMNS,
            *_CRITEO_CATEGORICAL_COLUMNS,
        )
        user_columns = [name for role in _ROLE_FIELDS for name in values.get(role) or ()]
        user_columns.append(values.get("weight"))
        assigned = {normalize_column_name(str(name)) for name in user_columns}
        defaults = {"numeric": _CRITEO_NUMERIC_COLUMNS, "categorical": _CRITEO_CATEGORICAL_COLUMNS}
        for role, names in defaults.items():
            unassigned = [name for name in names if name not in assigned]
            result[role] = (*values.get(role, ()), *unassigned)
        return result

    @model_validator(mode="after")
    def _validate_columns(self) -> Self:
        for positive, threshold in map(self.get_label_rule, self.labels or [""]):
            if positive and threshold is not None:
                raise ValueError(
                    f"set positive or threshold, not both; got positive={list(positive)} "
                    f"and threshold={threshold}"
                )
        for field, rule in {"positive": self.positive, "threshold": self.threshold}.items():
            if isinstance(rule, dict) and (unknown_names := rule.keys() - set(self.labels)):
                raise ValueError(
                    f"{field} names {min(unknown_names)!r}, which is not a label; "
                    f"the labels are {list(self.labels)}"
                )
        if chained_names := self.shared.keys() & set(self.shared.values()):
            raise ValueError(
                f"{min(chained_names)!r} is both a key and a value of shared; "
                "map every column directly to the column that defines the table"
            )
        if (name := _find_duplicate(self.get_assigned_columns())) is not None:
            raise ValueError(f"column {name!r} is assigned two roles")
        if (name := _find_duplicate(self.columns)) is not None:
            raise ValueError(f"column {name!r} occurs more than once in columns")
        return self

    @property
    def labels(self) -> tuple[str, ...]:
        """`label` as a tuple of column names."""
        if isinstance(self.label, str):
            return (self.label,)
        return self.label or ()

    def get_label_rule(self, name: str) -> tuple[tuple[str, ...], float | None]:
        """Return the positive values and the threshold of the label `name`."""
        positive = self.positive
        if isinstance(positive, dict):
            positive = positive.get(name, ())
        threshold = self.threshold
        if isinstance(threshold, dict):
            threshold = threshold.get(name)
        return positive, threshold

    def get_assigned_columns(self) -> tuple[str, ...]:
        """Return the columns that have an explicit role."""
        weight = (self.weight,) if self.weight else ()
        features = (*self.numeric, *self.times, *self.categorical, *self.lists)
        return (*self.labels, *weight, *features, *self.ignore)

    def dump_fingerprint(self) -> dict[str, Any]:
        """Return the settings as JSON without join paths: checksums identify the files."""
        return self.model_dump(mode="json", exclude={"join": {"__all__": {"file"}}})

    def get_hash_rows(self, name: str) -> int | None:
        """Return the number of hash buckets of the table `name`, or None for a vocabulary."""
        return self.hash_rows.get(name) if isinstance(self.hash_rows, dict) else self.hash_rows
