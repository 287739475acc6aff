"""`recbench run pipe` on a tiny model. Timings are not asserted."""

import json
import math

import pytest
from typer.testing import CliRunner

from recloop.bench.cli.main import app

SIZES = ("layers=1", "width=8", "feed_forward=8", "heads=2", "length=4", "dropout=0")
TINY_MODEL_FLAGS = [argument for size in SIZES for argument in ("--set", f"model.{size}")]


def run_pipe_suite(*flags):
    return CliRunner().invoke(app, ["run", "pipe", *TINY_MODEL_FLAGS, *map(str, flags)])


def get_json_result(*flags):
    invocation = run_pipe_suite(*flags, "--max-ratio", "inf", "--json")
    assert invocation.exit_code == 0, invocation.output
    return json.loads(invocation.stdout)


@pytest.fixture
def text_path(tmp_path):
    (tmp_path / "text").write_text("a stitch in time saves nine\n" * 12)
    return tmp_path / "text"


def test_pipe_suite_candidates_match_and_resume(text_path, tmp_path):
    flags = "--data", text_path, "--batch-size", 5, "--keep-in", tmp_path / "runs"
    result = get_json_result(*flags, "--epochs", 2, "--contenders", "pipeline,fairscale,one-thread")
    assert (result["stages"], result["devices"], result["micro_batches"]) == (2, ["cpu"] * 2, 5)
    assert (result["steps"], result["vocabulary"], sum(result["balance"])) == (8, 8, 4)
    assert len(result["peak_memory_bytes"]) == 2
    assert result["words_per_s"] > 0 and result["predicted_step_s"] > 0
    assert result["perplexity"] == pytest.approx(math.exp(result["eval_loss"]))
    for summary in result["by_contender"].values():
        assert summary["perplexity"] == pytest.approx(result["perplexity"], rel=1e-4)
    (sample,) = result["cases"][0]["contenders"]["pipeline"]["samples"]
    assert sample["examples"] == (2 * 18 - 2 * 5) * 4  # 18 rows per epoch, minus the warm-up

    resumed = get_json_result(*flags, "--epochs", 2, "--balance", 4)
    assert (resumed["resumed_from"], resumed["stages"], resumed["words_per_s"]) == (8, 1, None)
    assert resumed["perplexity"] == pytest.approx(result["perplexity"])


def test_pipe_suite_dry_run_prints_plan():
    invocation = run_pipe_suite(
        "--dry-run", "--stages", 3, "--balance", "count", "--set", "vocabulary=50"
    )
    assert "50 vocabulary entries" in invocation.stdout
    assert "balance [2, 1, 1], 16 micro-batches, 1f1b" in invocation.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--schedule 1f1b --micro-batches 1", "1F1B needs at least as many micro-batches"),
        ("--stages 5", "4 layers cannot make 5 stages"),
        ("--stages 3 --balance 2,2", "has 2 stages, but stages=3"),
        ("--balance 2,3", "has 5 layers"),
        ("--balance speed", "speed"),
        ("--size huge", "unknown size"),
        ("--batches 0", "greater than 0"),
        ("--data nowhere.txt", "cannot read nowhere.txt"),
        ("--contenders ours", "ours"),
        ("--set model.heads=3", "cannot be shared by 3 heads"),
        ("--set memory_cap_gb=0.0001 --dry-run", "over the memory cap"),
    ],
)
def test_pipe_suite_invalid_input_exits_2(flags, message):
    invocation = run_pipe_suite(*flags.split())
    assert (invocation.exit_code, message in invocation.stderr) == (2, True), invocation.output
