"""The settings of a model's embedding tables and their optimizer."""

from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from recloop.core.errors import UserError
from recloop.core.settings import Settings
from recloop.sparse.data.settings import Column
from recloop.sparse.embeddings.fused_update import TableOptimizerType
from recloop.sparse.embeddings.tables import Pooling, Table

if TYPE_CHECKING:
    from recloop.sparse.data.features.spec import FeatureSpec


class EmbeddingSettings(Settings):
    """The shapes, initialization and optimizer of the embedding tables."""

    width: PositiveInt = 16
    """The embedding dimension of the tables, and of the dot-product interactions."""
    widths: dict[Column, PositiveInt] = Field(default_factory=dict)
    """Embedding dimensions by table name, which override `width`. For dot-product interactions,
    these embeddings are projected to `width`."""
    pooling: Pooling | dict[Column, Pooling] = "mean"
    """The pooling of list features, `mean` or `sum`: one value for all, or by column name."""
    init_scale: NonNegativeFloat = 0.01
    """The weights are initialized uniformly between `-init_scale` and `init_scale`."""
    optimizer: TableOptimizerType = "adagrad"
    """The sparse optimizer: `sgd`, `adagrad`, `adam`, or `rowwise_adagrad`, which has one
    accumulator per row and so needs about half the memory of `adagrad`."""
    lr: NonNegativeFloat = 0.05
    """The learning rate of the tables. The default is for both Adagrad variants; Adam needs a
    lower one and SGD a higher one."""
    eps: PositiveFloat = 1e-8
    """Added to the square root of the optimizer's second moment."""

    def create_tables(self, spec: "FeatureSpec") -> list[Table]:
        """Return the table of each lookup in `spec`.

        Raises:
            UserError: If `widths` or `pooling` names a column without a table, or `widths` names
                a column that uses the table of another.
        """
        self._validate_column_names(spec)
        lookups = spec.lookups
        # Both pooling modes return a single id's embedding unchanged, so a single-valued feature
        # takes the mode of the list feature that shares its table. Sharded tables require one mode.
        pooling_by_table = {
            lookup.table: self._get_list_pooling(lookup.column)
            for lookup in lookups
            if lookup.is_list
        }
        tables = []
        for lookup in lookups:
            if lookup.is_list:
                pooling = self._get_list_pooling(lookup.column)
            else:
                pooling = pooling_by_table.get(lookup.table, "sum")
            embedding_dim = self.widths.get(lookup.table, self.width)
            tables.append(Table(lookup.table, lookup.rows, embedding_dim, pooling))
        return tables

    def _get_list_pooling(self, column: str) -> Pooling:
        if isinstance(self.pooling, dict):
            return self.pooling.get(column, "mean")
        return self.pooling

    def _validate_column_names(self, spec: "FeatureSpec") -> None:
        shared_tables = spec.settings.shared
        known_names = {*(lookup.table for lookup in spec.lookups), *spec.left_out, *shared_tables}
        for key, value in (("widths", self.widths), ("pooling", self.pooling)):
            if isinstance(value, dict) and (unknown_names := value.keys() - known_names):
                raise UserError(
                    f"embeddings.{key} names {min(unknown_names)!r}, which has no table"
                )
        if sharing_columns := self.widths.keys() & shared_tables.keys():
            column = min(sharing_columns)
            raise UserError(
                f"embeddings.widths names {column!r}, which shares the table of "
                f"{shared_tables[column]!r}; set the width of {shared_tables[column]!r} instead"
            )
