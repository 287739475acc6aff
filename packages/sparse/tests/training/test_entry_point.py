import json
import shutil
import tomllib

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from recloop import sparse
from recloop.core import LoopSettings, ModuleTask, NonFiniteError, RunFolder, UserError, fit
from recloop.core.observability.loggers import read_json_lines
from recloop.core.settings import merge_settings

BASE_SETTINGS = {"data": {"label": "y", "lists": {"tags": ";"}}, "log": {"progress": False}}


def create_click_table(row_count, seed=0, users=range(30)):
    rng = np.random.default_rng(seed)
    user = rng.choice(users, row_count)
    price = rng.normal(size=row_count) * 50
    tag = rng.integers(4, size=row_count)
    logit = 1.5 * np.sin(user) + price / 50 + (tag == 2)
    return pa.table(
        {
            "user": [f"u{n}" for n in user],
            "price": np.where(
                rng.random(row_count) < 0.02, rng.choice([np.inf, np.nan], row_count), price
            ),
            "tags": [";".join("abc"[:n]) for n in tag],
            "y": (rng.random(row_count) < 1 / (1 + np.exp(-logit))).astype(int),
        }
    )


def write_csv(table, path):
    pyarrow.csv.write_csv(table, path)
    return path


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_csv(create_click_table(3000), tmp_path_factory.mktemp("log") / "log.csv")


@pytest.fixture(scope="module")
def run(tmp_path_factory, log):
    out = tmp_path_factory.mktemp("run")
    train(log, out)
    return out


def train(log, out, /, **overrides):
    return sparse.train(log, out, **merge_settings(BASE_SETTINGS, overrides))


def load_weights(run, checkpoint=None):
    return sparse.SavedRun.open(run, checkpoint).load_model()[0].state_dict()


def test_evaluate_after_training_matches_scikit_learn(run, tmp_path):
    table = create_click_table(5000, seed=1, users=range(33))
    test_path = write_csv(table, tmp_path / "test.csv")
    scores = sparse.predict(run, test_path)
    values = sparse.evaluate(run, test_path)
    assert values["rows"] == 5000
    assert values["auc"] > 0.75
    assert values["auc"] == pytest.approx(roc_auc_score(table["y"], scores), abs=1e-12)
    assert values["logloss"] == pytest.approx(log_loss(table["y"], scores), abs=1e-6)
    pq.write_table(
        table.drop_columns("y").take(np.arange(5000)[::-1].copy()), tmp_path / "r.parquet"
    )
    assert sparse.predict(run, [tmp_path / "r.parquet", test_path]) == pytest.approx(
        np.concatenate([scores[::-1], scores]), abs=1e-6
    )
    for name, read in (("s.csv", pyarrow.csv.read_csv), ("s.parquet", pq.read_table)):
        for _ in range(2):
            assert sparse.write_predictions(run, test_path, tmp_path / name) == 5000
        assert (read(tmp_path / name)["score"].to_numpy().astype("f") == scores).all()


def test_evaluate_by_default_reproduces_logged_metrics_of_best_checkpoint(run, log):
    result = train(log, run)
    lines = read_json_lines(run / "metrics.jsonl")
    assert result.stopped_early
    assert result.resumed_from == result.steps > result.best_step
    values = sparse.evaluate(run)
    (line,) = (line for line in lines if line["step"] == values["step"] == result.best_step)
    assert (values["rows"], values["logloss"]) == (300, line["valid/logloss"])
    assert sparse.evaluate(run, checkpoint="last")["logloss"] == lines[-1]["valid/logloss"]
    watched = sparse.watch(run)["evaluations"]
    assert watched[-1]["auc"] == lines[-1]["valid/auc"]
    assert sparse.watch(run)["evaluations"] == []


def test_evaluate_accepts_file_iterator(run, log):
    assert sparse.evaluate(run, log.parent.glob("*.csv"))["rows"] == 3000


def test_write_predictions_on_failure_keeps_existing_files(run, log, tmp_path):
    out = tmp_path / "scores.csv"
    before = log.read_bytes()
    with pytest.raises(UserError, match="will not be overwritten"):
        sparse.write_predictions(run, log, log)
    sparse.write_predictions(run, log, out)
    scores = out.read_bytes()
    (tmp_path / "bad.csv").write_bytes(before + b"u1,cheap,a,1\n")
    with pytest.raises(UserError, match="row 3001, column 'price'"):
        sparse.write_predictions(run, [log, tmp_path / "bad.csv"], out)
    assert log.read_bytes() == before
    assert out.read_bytes() == scores
    assert len(list(tmp_path.iterdir())) == 2


def test_evaluate_with_unseen_label_value_raises(tmp_path):
    table = create_click_table(300)

    def write_with_labels(positive, negative):
        labels = [positive if y else negative for y in table["y"].to_pylist()]
        return write_csv(table.set_column(3, "y", [labels]), tmp_path / f"{positive}.csv")

    train(write_with_labels("buy", "skip"), tmp_path / "run", steps=3, data={"positive": ["buy"]})
    with pytest.raises(UserError, match=r"never saw the label '(buy|skip)\.'"):
        sparse.evaluate(tmp_path / "run", write_with_labels("buy.", "skip."))
    values = sparse.evaluate(
        tmp_path / "run", write_with_labels("buy.", "skip."), positive=["buy."]
    )
    assert (
        values["auc"] == sparse.evaluate(tmp_path / "run", write_with_labels("buy", "skip"))["auc"]
    )


@pytest.mark.parametrize("optimizer_type", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_gradient_accumulation_matches_full_batch(log, tmp_path, optimizer_type):
    settings = {
        "steps": 50,
        "batch_size": 130,
        "embeddings": {"optimizer": optimizer_type, "lr": 0.01},
    }
    for micro_batch_count in (1, 4):
        update = {"accumulate": micro_batch_count, "clip_norm": 0.1}
        train(log, tmp_path / str(micro_batch_count), update=update, **settings)
    torch.testing.assert_close(
        load_weights(tmp_path / "1"), load_weights(tmp_path / "4"), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {"update": {"precision": "bf16"}},
        {"update": {"precision": "fp16"}},
        {"embeddings": {"width": 7, "widths": {"Tags": 3}, "pooling": {"tags": "sum"}}},
        {"data": {"hash_rows": 1000}},
        {"data": {"ignore": ["price"]}},
        {
            "optimizer": {"name": "adagrad", "lr": 0.02},
            "model": {"name": "dlrm", "activation": "relu", "top": []},
        },
        {"optimizer": {"name": "sgd", "lr": 0.5}},
    ],
)
def test_train_with_non_default_settings_learns(log, tmp_path, overrides):
    train(log, tmp_path, epochs=2, **overrides)
    assert sparse.evaluate(tmp_path, log)["auc"] > 0.72


def test_train_applies_embedding_settings_to_tables(log, tmp_path):
    embeddings = {"widths": {"user": 5}, "pooling": "sum"}
    train(log, tmp_path / "a", steps=1, embeddings=embeddings, data={"hash_rows": {"tags": 9}})
    tables = sparse.SavedRun.open(tmp_path / "a").load_model()[0].tables.tables
    assert tables[1:] == (sparse.Table("user", 31, 5), sparse.Table("tags", 9, 16, "sum"))
    with pytest.raises(UserError, match="'nope', which has no table"):
        train(log, tmp_path / "b", embeddings={"widths": {"nope": 5}})
    with pytest.raises(UserError, match="the tables need"):
        train(log, tmp_path / "b", embeddings={"width": 4096}, data={"hash_rows": 2**31 - 1})


def test_train_with_only_dense_features_learns(tmp_path):
    log = write_csv(create_click_table(2000).select(["price", "y"]), tmp_path / "log.csv")
    assert sparse.train(log, tmp_path / "run", label="y").evaluation["valid"]["auc"] > 0.62


def test_train_on_divergence_stops_with_finite_weights(log, tmp_path):
    with pytest.raises(NonFiniteError, match="at step 2"):
        train(log, tmp_path, steps=9, optimizer={"lr": 1e30}, checkpoint={"every_steps": 1})
    assert all(weight.isfinite().all() for weight in load_weights(tmp_path).values())


def test_train_step_on_fp16_overflow_skips_table_update():
    settings = sparse.TaskSettings(update={"precision": "fp16"}, model={"name": "dlrm"})
    model = sparse.ClickModel(1, [sparse.Table("a", 3, 16)], settings)
    task = sparse.ClickTask(model, settings)
    before = model.tables.flat_weights.clone()
    ids = sparse.Bags.one_hot(torch.ones(1, 1, dtype=torch.int64))
    batch = sparse.Batch(torch.full((1, 1), 2000.0), ids, torch.ones(1))
    task.train_step(batch)
    assert (task.updater.overflows, model.tables.flat_weights.equal(before)) == (1, True)
    while task.updater.overflows == task.updater.steps:
        task.train_step(batch)
    assert model.tables.flat_weights.isfinite().all()
    assert not model.tables.flat_weights.equal(before)


def test_train_with_absent_list_separator_warns(log, tmp_path, caplog):
    train(log, tmp_path, steps=1, data={"lists": {"tags": "|"}})
    assert "no cell of 'tags' has two values separated by '|'" in caplog.text


def test_resume_with_more_steps_keeps_split_and_schedule(log, tmp_path):
    overrides = {"schedule": {"decay": "linear"}, "log": {"every_steps": 5}}
    train(log, tmp_path / "a", steps=10, **overrides)
    shutil.rmtree(tmp_path / "a" / "prepared")
    moved = shutil.copy(log, tmp_path / "moved.csv")
    assert train(moved, tmp_path / "a", steps=20, **overrides).resumed_from == 10
    learning_rates = [
        line["lr/tables"] for line in read_json_lines(tmp_path / "a" / "metrics.jsonl")
    ]
    assert learning_rates[1:] == pytest.approx([0.005] * 3)
    stored_settings = tomllib.loads((tmp_path / "a" / "settings.toml").read_text())
    sparse.train(log, tmp_path / "b", **stored_settings | {"steps": 20})
    torch.testing.assert_close(
        load_weights(tmp_path / "a"), load_weights(tmp_path / "b"), rtol=0, atol=0
    )
    stopped = train(log, tmp_path / "c")
    extended = train(log, tmp_path / "c", steps=stopped.steps + 5)
    assert (extended.steps, extended.evaluation["valid"]["rows"]) == (stopped.steps + 5, 300)


def test_resume_with_changed_data_or_settings_raises(run, log, tmp_path):
    record = json.loads((run / "run.json").read_text())
    with pytest.raises(UserError, match=r"embeddings\.width was 16, is now 8"):
        train(log, run, embeddings={"width": 8})
    with pytest.raises(UserError, match=r"data_checksums\.train was"):
        train(write_csv(create_click_table(3000, seed=5), tmp_path / "log.csv"), run)
    assert json.loads((run / "run.json").read_text()) == record


def test_train_into_non_ranking_run_raises_and_changes_nothing(log, tmp_path):
    model = torch.nn.Linear(1, 1)
    task = ModuleTask(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss())
    fit(task, [(torch.ones(1, 1), torch.ones(1, 1))], LoopSettings(steps=1), out=tmp_path)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match="not a ranking run"):
        train(log, tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_warm_start_keeps_rows_of_known_values(log, tmp_path):
    def load_rows_by_value(run):
        values = sparse.SavedRun.open(run).spec.ids[0].vocabulary.to_pylist()
        with RunFolder(run).reading() as checkpoint:
            state = checkpoint.load("task")
        name = "tables.user.weight"
        accumulators = state["optimizers"]["tables"]["state"][name]["sum"]
        return dict(
            zip([None, *values], zip(state["model"][name], accumulators, strict=True), strict=True)
        )

    old = tmp_path / "old"
    new = tmp_path / "new"
    train(log, old, epochs=1)
    new_data = create_click_table(2000, seed=3, users=range(15, 50)).select(
        ["y", "tags", "price", "user"]
    )
    frozen = {"steps": 1, "batch_size": 1, "embeddings": {"lr": 0}, "optimizer": {"lr": 0}}
    warm_start = {"source": old, "optimizer": True}
    result = train(
        write_csv(new_data, tmp_path / "new_data.csv"), new, warm_start=warm_start, **frozen
    )
    assert (result.steps, result.resumed_from) == (1, None)
    before = load_rows_by_value(old)
    after = load_rows_by_value(new)
    assert (len(before), len(after)) == (31, 51)
    assert all(after[value][0].equal(row) for value, (row, _) in before.items())
    assert sum(after[value][1].ne(total).any() for value, (_, total) in before.items()) <= 1
    in_range = np.abs(create_click_table(3000)["price"].to_numpy()) < 100
    assert (sparse.predict(new, log) == sparse.predict(old, log))[in_range].all()
    shutil.rmtree(old)
    resumed = train(tmp_path / "new_data.csv", new, warm_start=warm_start, **frozen | {"steps": 2})
    assert resumed.resumed_from == 1
    with pytest.raises(UserError, match="does not exist"):
        train(log, tmp_path / "third", warm_start=warm_start)


def test_warm_start_from_vocabulary_to_hashing_skips_table(run, log, tmp_path, caplog):
    train(log, tmp_path, steps=1, warm_start={"source": run}, data={"hash_rows": {"user": 31}})
    assert "tables.user.weight (its vocabulary is incompatible)" in caplog.text


def test_warm_start_inherits_only_shapes_and_encoding(log, tmp_path, caplog):
    source = tmp_path / "source"
    target = tmp_path / "target"
    train(
        log,
        source,
        steps=1,
        model={"name": "masknet", "top": [4], "blocks": 1},
        embeddings={"width": 4, "widths": {"user": 3, "tags": 2}, "lr": 0.3, "optimizer": "sgd"},
        data={"hash_rows": {"user": 7}},
        regularisation={"prior": 1},
    )
    overrides = {"warm_start": {"source": source}, "model": {"top": [5]}}
    without_tags = {"label": "y", "log": {"progress": False}}
    new_data = create_click_table(300).drop_columns("tags")
    with caplog.at_level("INFO", "recloop"):
        sparse.train(new_data, target, steps=1, **without_tags, **overrides)
    assert 'data.hash_rows={"user": 7}' in caplog.text
    assert 'model.name="masknet", model.blocks=1, embeddings.width=4' in caplog.text

    settings = sparse.SavedRun.open(target).settings
    assert (settings.model.name, settings.model.blocks, settings.model.top) == ("masknet", 1, (5,))
    assert (settings.embeddings.width, settings.embeddings.widths) == (4, {"user": 3})
    assert settings.data.hash_rows == {"user": 7}
    assert (settings.embeddings.lr, settings.embeddings.optimizer) == (0.05, "adagrad")
    assert settings.regularisation.prior == 12

    shutil.rmtree(source)
    assert sparse.train(new_data, target, steps=2, **without_tags, **overrides).resumed_from == 1
