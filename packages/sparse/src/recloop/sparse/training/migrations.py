"""Migration of the settings in `run.json` to the current schema."""

from collections.abc import Mapping

from recloop.sparse.training.settings import TrainSettings

# Settings that the first release did not store, with the values that reproduce its behaviour.
_IMPLICIT_SETTINGS = {
    "data": {"bins": 0},
    "regularisation": {"prior": 0, "damping": 0},
    "shuffle_window": 2**62,
}


def migrate_settings(stored_settings: Mapping[str, object]) -> TrainSettings:
    """Return the stored settings of a run from any release, with every value explicit."""
    return TrainSettings.load(_IMPLICIT_SETTINGS, stored_settings)
