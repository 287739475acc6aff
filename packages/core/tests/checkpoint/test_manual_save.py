import pytest
import torch

from recloop.core import RunError
from recloop.core.checkpoint.manual_save import open_checkpoint, save_checkpoint
from recloop.core.filesystem import atomic_write


def load_tagged_weight(run_path):
    with open_checkpoint(run_path, tag="best") as checkpoint:
        return checkpoint.load("task")["weight"].item()


def test_save_checkpoint_existing_tag_is_replaced_and_stale_staging_is_deleted(tmp_path):
    save_checkpoint(tmp_path, 1, {"weight": torch.tensor(1)}, tag="best")
    (tmp_path / "tags" / ".interrupted.partial").mkdir()
    save_checkpoint(tmp_path, 2, {"weight": torch.tensor(2)}, tag="best")
    assert load_tagged_weight(tmp_path) == 2
    assert [path.name for path in (tmp_path / "tags").iterdir()] == ["best"]


def test_save_checkpoint_failed_commit_restores_previous_checkpoint(tmp_path, monkeypatch):
    def fail_commit(staging_path, path):
        raise OSError("injected")

    save_checkpoint(tmp_path, 1, {"weight": torch.tensor(1)}, tag="best")
    monkeypatch.setattr(atomic_write, "commit_path", fail_commit)
    with pytest.raises(RunError, match=r"tags/best: injected"):
        save_checkpoint(tmp_path, 2, {"weight": torch.tensor(2)}, tag="best")
    assert [path.name for path in (tmp_path / "tags").iterdir()] == ["best"]
    assert load_tagged_weight(tmp_path) == 1
