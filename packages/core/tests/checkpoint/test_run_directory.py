import pytest

from jobs import (
    create_loop_settings,
    create_shuffled_loader,
    create_stochastic_task,
)
from recloop.core import UserError, fit


def test_fit_non_run_directory_is_not_modified(tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    for out in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(UserError, match=r"not a run|Cannot use"):
            fit(
                create_stochastic_task(),
                create_shuffled_loader(),
                create_loop_settings(steps=1),
                out=out,
            )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]
