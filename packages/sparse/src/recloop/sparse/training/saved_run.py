"""A trained run on disk: its settings, feature spec and model."""

import dataclasses
from typing import Self

from recloop.core.checkpoint.run_directory import CheckpointChoice, PathLike, RunFolder, locate_run
from recloop.core.device.selection import choose_device
from recloop.core.errors import UserError
from recloop.sparse.data.features.spec import FeatureSpec
from recloop.sparse.models.ranking_model import ClickModel, Placement
from recloop.sparse.models.settings import ModelSettings
from recloop.sparse.training.backend_check import select_verified_placement
from recloop.sparse.training.migrations import migrate_settings
from recloop.sparse.training.settings import (
    FEATURES_DIRECTORY,
    FINGERPRINT_SECTION,
    TaskSettings,
    TrainSettings,
)


def build_model(spec: FeatureSpec, settings: TaskSettings, placement: Placement) -> ClickModel:
    """Build a newly initialized model for the features in `spec`.

    Raises:
        UserError: If a setting names a table that does not exist.
        RunError: If the GPU backend fails its check against the CPU.
    """
    tables = settings.embeddings.create_tables(spec)
    table_names = {table.name for table in tables}
    if unknown_names := placement.sharding.kinds.keys() - table_names:
        raise UserError(
            f"sharding.kinds names {min(unknown_names)!r}, which has no table; "
            f"the tables are {sorted(table_names)}"
        )
    labels = spec.settings.labels
    placement = select_verified_placement(spec.dense_dim, tables, labels, settings, placement)
    return ClickModel(spec.dense_dim, tables, settings, placement, labels)


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """A ranking run that has at least one checkpoint."""

    directory: RunFolder
    checkpoint_choice: CheckpointChoice
    """The checkpoint that `load_model` reads."""
    settings: TrainSettings
    """The stored settings, migrated to the current schema."""
    spec: FeatureSpec
    requested_model: str | None
    """The model name that the caller passed to `open`."""

    @classmethod
    def open(
        cls, path: PathLike, checkpoint: CheckpointChoice = None, *, model: str | None = None
    ) -> Self:
        """Read the settings and the feature spec of a run.

        Args:
            path: A run directory or one of its checkpoint directories.
            checkpoint: `best`, `last` or a step. Defaults to the run's preferred checkpoint.
            model: The `module:Class` of a custom model, which is imported only if named here.

        Raises:
            UserError: If `path` is not a ranking run or has no checkpoint.
        """
        directory, checkpoint = locate_run(path, checkpoint)
        directory.read_metadata()  # raises if the directory is not a run
        if not directory.list_checkpoints():
            raise UserError(f"{directory.path} has no checkpoint yet")
        fingerprint = directory.get_fingerprint(FINGERPRINT_SECTION)
        if fingerprint is None:
            raise UserError(f"{directory.path} is not a ranking run")
        spec = FeatureSpec.load(directory.path / FEATURES_DIRECTORY)
        return cls(directory, checkpoint, migrate_settings(fingerprint["settings"]), spec, model)

    def create_model(self, placement: Placement) -> ClickModel:
        """Build the run's model without loading its weights.

        Raises:
            UserError: If the model is custom and `open` did not name it, or is built in and
                `open` named another.
        """
        stored_model = self.settings.model
        if self.requested_model is None:
            if stored_model.is_custom:
                raise UserError(
                    f"{self.directory.path} needs the custom model {stored_model.name}, which is "
                    f"not imported implicitly. If you trust that code, pass --model "
                    f"{stored_model.name}"
                )
            return build_model(self.spec, self.settings, placement)
        model_override = {"name": self.requested_model}
        if (
            not stored_model.is_custom
            and ModelSettings.load(model_override).name != stored_model.name
        ):
            raise UserError(
                f"the model of {self.directory.path} is {stored_model.name}, "
                f"not {self.requested_model}"
            )
        return build_model(self.spec, self.settings.replace({"model": model_override}), placement)

    def load_model(self, device: str | Placement = "cpu") -> tuple[ClickModel, int]:
        """Build the model and load its weights. For a sharded model this is a collective call.

        Args:
            device: A device name, or a `Placement`.

        Returns:
            The model in evaluation mode, and the step of the checkpoint.
        """
        placement = Placement(choose_device(device)) if isinstance(device, str) else device
        model = self.create_model(placement)
        directory = self.directory
        open_checkpoint = (
            directory.open_checkpoint_on_all_ranks if placement.sharded else directory.reading
        )
        with open_checkpoint(self.checkpoint_choice) as checkpoint:
            checkpoint.load_weights(model)
            return model.eval(), checkpoint.step
