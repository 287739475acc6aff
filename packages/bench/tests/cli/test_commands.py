import json
import subprocess
import sys

import pytest

from bench_jobs import get_json_result, run_recbench
from recloop.bench.datasets.synthetic_clicks import write_click_log


@pytest.fixture(autouse=True)
def working_directory_with_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_click_log(tmp_path / "log.csv", 500, seed=0)
    (tmp_path / "empty.csv").touch()


TRAIN = ("train", "log.csv", "--label", "clicked", "--out", "run")


def test_train_flags_config_and_set_merge_into_a_usable_run(tmp_path):
    (tmp_path / "c.toml").write_text("steps = 9\nseed = 4\n[embeddings]\nwidth = 4\nlr = 0.3")
    flags = "--config c.toml --steps 3 --set embeddings.width=8 --list topics:| --batch-size 7"
    flags += " --categorical position --ignore price,device --checkpoint-every 2 --valid log.csv"
    result = get_json_result(*TRAIN, *flags.split())
    assert (result["steps"], result["resumed_from"]) == (3, None)
    settings = json.loads((tmp_path / "run" / "run.json").read_text())["fixed"]["sparse"][
        "settings"
    ]
    embeddings = settings["embeddings"]
    assert (settings["seed"], settings["batch_size"], embeddings["width"], embeddings["lr"]) == (
        4,
        7,
        8,
        0.3,
    )
    assert (settings["data"]["lists"], settings["data"]["ignore"]) == (
        {"topics": "|"},
        ["price", "device"],
    )
    assert get_json_result(*TRAIN, *flags.split())["resumed_from"] == 3
    scores = get_json_result("eval", "run", "log.csv")
    assert (scores["rows"], scores["auc"]) == (500, result["evaluation"]["valid"]["auc"])
    assert get_json_result("eval", "run/checkpoints/step-000000002")["step"] == 2
    assert "500 rows, AUC" in run_recbench("eval", "run", "--checkpoint", 2).stdout
    watched = get_json_result("eval", "run", "a=log.csv", "log.csv", "--watch")["evaluations"]
    assert [(evaluation["step"], evaluation["partition"]) for evaluation in watched] == [
        (step, name) for step in (2, 3) for name in ("a", "log.csv")
    ]
    assert get_json_result("predict", "run", "log.csv", "--out", "new/s.csv")["rows"] == 500
    assert (tmp_path / "new" / "s.csv").read_text().startswith("score\n0.")


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("train nope.csv --label clicked --out run", "nope.csv does not exist"),
        ("train empty.csv --label clicked --out run", "empty.csv is empty"),
        ("train empty.csv --format criteo --out run", "empty.csv is empty"),
        ("train log.csv --format criteo --out run", "7 fields in a row, not 40"),
        ("train log.csv --label bought --out run", "no column 'bought'"),
        ("train log.csv --out run", "--label"),
        ("train log.csv --label clicked --out .", "is not a run"),
        ("--set model.depth=3", "unknown setting model.depth"),
        ("--model forest", "none of deepfm"),
        ("--steps 0", "steps"),
        ("--config nope.toml", "nope.toml"),
        ("--config log.csv", "log.csv"),
        ("--list topics", "COLUMN:SEPARATOR"),
        ("--numeric device", "column 'device'"),
        ("--numeric price --ignore price", "two roles"),
        ("--label price", "column 'price'"),
        ("--join log.csv", "FILE:KEY"),
        ("--weight device", "column 'device'"),
        ("--valid-by price --valid log.csv", "not both"),
        ("export nope --out e", "nope is not a run"),
        ("--warm-start nope", "nope is not a run"),
        ("--set schedule.decay=linear", "total_steps"),
        ("eval nope log.csv", "nope is not a run"),
        ("eval . log.csv", "has no run.json"),
        ("predict nope log.csv --out s.csv", "nope is not a run"),
        ("run sparse --workload huge", "unknown workload 'huge'"),
    ],
)
def test_command_invalid_input_exits_2_without_output(tmp_path, command, expected_message):
    invocation = run_recbench(*(TRAIN if command.startswith("--") else ()), *command.split())
    assert (invocation.exit_code, invocation.stdout) == (2, "")
    assert expected_message in invocation.stderr.splitlines()[-1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty.csv", "log.csv"]


def test_export_with_joins_labels_and_custom_model_succeeds(tmp_path):
    (tmp_path / "devices.csv").write_text("name,inches\nphone,6\ntablet,10\ndesktop,27\n")
    model_flags, join = ("--model", "own_models:Tower"), ("--join", "devices.csv:device=name")
    flags = "--label position --set data.threshold.position=5 --group user_id --valid-by price"
    result = get_json_result(*TRAIN, *flags.split(), "--steps", 3, *model_flags, *join)
    assert 45 < result["evaluation"]["valid"]["rows"] < 55
    roles = "train log.csv --config run/roles.toml --out run --steps 3"
    assert get_json_result(*roles.split(), *model_flags)["resumed_from"] == 3
    assert (
        "position/calibration: "
        in run_recbench("eval", "run", "log.csv", *model_flags, *join).stdout
    )
    assert get_json_result("export", "run", "--out", "served", *model_flags)["labels"] == [
        "clicked",
        "position",
    ]
    invocation = run_recbench("train", "log.csv", "--config", "run/settings.toml", "--out", "other")
    assert invocation.exit_code == 2 and "add --model own_models:Tower" in invocation.stderr


def test_train_non_finite_loss_exits_1():
    invocation = run_recbench(*TRAIN, "--set", "optimizer.lr=1e30")
    assert invocation.exit_code == 1
    assert "not finite at step 2" in invocation.stderr


def test_demo_auc_is_between_chance_and_oracle():
    result = get_json_result("demo", "--rows", 30_000)
    assert 0.65 < result["auc"] < result["auc_of_true_probabilities"]


SINGLE_RUN = ("--runs", 1, "--max-ratio", "inf")


def test_loop_and_checkpoint_suites_report_summary_metrics():
    assert get_json_result("run", "loop", "--rounds", 1, *SINGLE_RUN)["examples_per_s"] > 0
    result = get_json_result("run", "checkpoint", "--gigabytes", 0.01, "--saves", 1, *SINGLE_RUN)
    assert result["stall_ratio"] == pytest.approx(result["cases"][0]["ratios"]["recloop"]["value"])


def test_engines_suite_loss_matches_manual_deepspeed_loop():
    size_flags = ("--zero", 2, "--width", 16, "--batch-size", 8, "--steps", 3, "--fit")
    (case,) = get_json_result("run", "engines", *size_flags, *SINGLE_RUN)["cases"]
    losses = [runs["loss"] for runs in case["contenders"].values()]
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-6)


def test_prepare_and_scorer_suites_report_summary_metrics():
    assert get_json_result("run", "prepare", "--rows", 5000, *SINGLE_RUN)["rows"] == 5000
    assert (
        get_json_result("run", "scorer", "--records", 20, *SINGLE_RUN)["largest_difference"] < 1e-5
    )


def test_main_import_loads_no_slow_modules():
    slow_modules = {"torch", "numpy", "pydantic", "scipy", "jinja2"}
    code = f"import sys, recloop.bench.cli.main; sys.exit(bool({slow_modules} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
