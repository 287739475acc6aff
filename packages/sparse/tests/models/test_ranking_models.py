import itertools
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score
from torch.nn.functional import binary_cross_entropy_with_logits

from recloop import sparse
from recloop.core import UserError
from recloop.sparse.embeddings.l2_penalty import L2PenaltyTransform
from recloop.sparse.models.layers.interaction import compute_fm_terms
from recloop.sparse.models.ranking_model import Placement
from recloop.sparse.models.registry import build_dense_model, init_output_bias
from recloop.sparse.objectives.binary import BINARY_OBJECTIVE
from recloop.sparse.training.saved_run import build_model

MODELS = ["deepfm", "dlrm", "dcnv2", "masknet"]


def create_click_log(row_count, seed=0):
    rng = np.random.default_rng(seed)
    item = rng.integers(20, size=row_count)
    price = rng.normal(size=row_count)
    history = [rng.integers(25, size=rng.integers(4)).tolist() for _ in range(row_count)]
    noise = rng.logistic(size=(2, row_count))
    return pd.DataFrame(
        {
            "item": item,
            "history": history,
            "price": price,
            "worth": rng.integers(3, size=row_count),
            "clicked": 2 * np.sin(item) + noise[0] > 0,
            "stars": np.where(2 * price + noise[1] > 1, 5, 2),
        }
    )


@given(st.integers(1, 9), st.integers(1, 6), st.sampled_from([3, 16, 17, 40]), st.integers(1, 3))
def test_fm_terms_match_explicit_pairwise_sum(
    batch_size, feature_count, embedding_dim, label_count
):
    torch.manual_seed(0)
    inputs = (
        torch.randn(batch_size, feature_count * embedding_dim),
        torch.randn(label_count, feature_count),
    )

    def compute_reference(pooled, importance):
        vectors = pooled.view(batch_size, feature_count, embedding_dim)
        total = vectors[:, :, :label_count].sum(1) + 0 * importance.sum()
        factors = vectors[:, :, label_count:]
        for i, j in itertools.combinations(range(feature_count), 2):
            product = (factors[:, i] * factors[:, j]).sum(1, keepdim=True)
            total = total + product * importance[:, i] * importance[:, j] / feature_count**0.5
        return total

    def run_forward_backward(function, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        gradients = torch.autograd.grad(output.sin().sum(), leaves)
        return [tensor.float() for tensor in (output, *gradients)]

    expected = run_forward_backward(compute_reference, torch.float64)
    for dtype in (torch.float32, torch.float64):
        actual = run_forward_backward(compute_fm_terms, dtype)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=10)
@given(st.integers(0, 3), st.lists(st.sampled_from([4, 7]), max_size=3), st.integers(1, 2))
def test_built_in_model_on_kernels_matches_float64(name, dense_count, embedding_dims, label_count):
    inputs = sparse.ModelInputs(dense_count + (not embedding_dims), embedding_dims, 4, label_count)
    torch.manual_seed(0)
    model = build_dense_model(inputs, sparse.ModelSettings(name=name, top=(9,)))
    features = (torch.randn(5, inputs.numbers), torch.randn(5, sum(embedding_dims)))
    results = []
    for dtype in (torch.float32, torch.float64):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in features]
        logits = model.to(dtype)(*leaves)
        nonempty = [tensor for tensor in (*leaves, *model.parameters()) if tensor.numel()]
        results.append([logits, *torch.autograd.grad(logits.sin().sum(), nonempty)])
    assert logits.numel() == 5 * label_count
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("name", MODELS)
def test_init_output_bias_sets_last_layer_of_built_in_model(name):
    model = build_dense_model(
        sparse.ModelInputs(1, [4], 4, 2), sparse.ModelSettings(name=name, top=(9,))
    )
    positive_rates = torch.tensor([0.01, 0.5])
    init_output_bias(model, name, BINARY_OBJECTIVE.compute_initial_bias(positive_rates))
    bias = model.state_dict()["top.layers.1.bias"]
    torch.testing.assert_close(BINARY_OBJECTIVE.transform_output(bias), positive_rates)


@pytest.mark.parametrize(
    ("name", "expected"), [("DCN", "dcnv2"), ("Mask-Net", "masknet"), ("a.b:C_d", "a.b:C_d")]
)
def test_model_settings_normalize_name(name, expected):
    assert sparse.ModelSettings(name=name).name == expected


@pytest.mark.parametrize("name", [*MODELS, "own_models:Tower"])
def test_model_with_two_labels_weights_and_shared_table_learns(tmp_path, name):
    data = {"threshold": {"stars": 4}, "weight": "worth", "group": "item"}
    data["shared"] = {"history": "item"}
    options = {"label": ["clicked", "stars"], "data": data, "model": {"name": name}}
    sparse.train(
        create_click_log(4000), tmp_path / "run", epochs=4, optimizer={"lr": 0.003}, **options
    )
    test_data = create_click_log(2000, seed=1)
    values = sparse.evaluate(tmp_path / "run", test_data, model=name)
    scores = sparse.predict(tmp_path / "run", test_data[["item", "history", "price"]], model=name)
    for label_scores, label, targets in zip(
        scores.T, options["label"], (test_data["clicked"], test_data["stars"] > 3), strict=True
    ):
        assert values[f"{label}/auc"] > 0.78
        for key, metric in (("auc", roc_auc_score), ("logloss", log_loss)):
            expected = metric(targets, label_scores, sample_weight=test_data["worth"])
            assert values[f"{label}/{key}"] == pytest.approx(expected, abs=1e-6)
    assert values["clicked/grouped_auc"] < 0.6 < values["stars/grouped_auc"]
    sparse.write_predictions(tmp_path / "run", test_data, tmp_path / "s.csv", model=name)
    assert list(pd.read_csv(tmp_path / "s.csv")) == ["score", "score_clicked", "score_stars"]
    weights = sparse.SavedRun.open(tmp_path / "run", model=name).load_model()[0].state_dict()
    assert weights["tables.item.weight"].shape == (26, 16)
    assert "tables.history.weight" not in weights


def test_train_step_with_sgd_matches_gradient_of_weighted_loss_and_l2_penalty(tmp_path):
    data = sparse.DataSettings(label="clicked", weight="worth", ignore=["history", "stars"])
    prepared = sparse.prepare(create_click_log(300), tmp_path / "p", data)
    sgd_settings = {
        "embeddings": {"optimizer": "sgd", "lr": 1, "init_scale": 1, "widths": {"item": 5}}
    }
    settings = sparse.TaskSettings.load(sgd_settings)
    model = build_model(prepared.spec, settings, Placement())
    add_penalties = L2PenaltyTransform(prepared.train, prepared.spec.lookups, strength=7)
    (batch,) = sparse.Batches(prepared.train, 300, finish=add_penalties)
    tables = [weight.clone().requires_grad_() for weight in model.tables.weights().values()]
    ids = batch.bags.ids.view(len(tables), 300)
    pooled = torch.cat([table[rows] for table, rows in zip(tables, ids, strict=True)], dim=1)
    weights = torch.tensor(
        create_click_log(300)["worth"] / create_click_log(300)["worth"].mean()
    ).float()
    loss = binary_cross_entropy_with_logits(
        model.compute_logits(batch.numbers, pooled), batch.labels, weights
    )
    loss = loss + sum(
        7 / 2 * table[rows.unique()].square().sum() / 300
        for table, rows in zip(tables, ids, strict=True)
    )
    gradients = torch.autograd.grad(loss, tables)
    expected = [table - gradient for table, gradient in zip(tables, gradients, strict=True)]
    sparse.ClickTask(model, settings).train_step(batch)
    torch.testing.assert_close(list(model.tables.weights().values()), expected)


def test_l2_penalty_of_list_feature_is_mean_over_ids(tmp_path):
    data = sparse.DataSettings(label="clicked", ignore=["price", "worth", "stars"])
    prepared = sparse.prepare(create_click_log(300), tmp_path / "p", data)
    add_penalties = L2PenaltyTransform(prepared.train, prepared.spec.lookups, strength=7)
    (batch,) = sparse.Batches(prepared.train, 300, finish=add_penalties)
    bags = batch.bags.ids.split(batch.bags.offsets.diff().tolist())[300:]
    id_counts = torch.cat(bags).bincount()
    expected = torch.stack([(7 / id_counts[bag]).mean().nan_to_num() for bag in bags])
    torch.testing.assert_close(batch.penalties[:, 1], expected)


def test_click_task_with_slow_cpu_precision_warns(monkeypatch, caplog):
    for precision, has_bf16 in (("bf16", True), ("bf16", False), ("fp16", True), ("fp32", False)):
        monkeypatch.setattr("recloop.sparse.training.ranking_task.HAS_BF16", has_bf16)
        settings = sparse.TaskSettings.load({"update": {"precision": precision}})
        caplog.clear()
        sparse.ClickTask(sparse.ClickModel(1, [], settings), settings)
        is_slower = precision == "fp16" or (precision == "bf16" and not has_bf16)
        assert ("slower than fp32" in caplog.text) == is_slower


def test_custom_model_unless_requested_is_not_imported(tmp_path):
    custom_model = {"name": "own_models:Tower", "options": {"hidden": 3}}
    log = create_click_log(200)
    run = tmp_path / "run"
    sparse.train(log, run, label="clicked", steps=2, model=custom_model)
    sys.modules.pop("own_models")
    for call in (
        lambda: sparse.predict(run, log),
        lambda: sparse.evaluate(run, log),
        lambda: sparse.watch(run, {"a": log}),
        lambda: sparse.export(run, tmp_path / "export"),
        lambda: sparse.train(log, run, label="clicked", steps=3),
    ):
        with pytest.raises(UserError, match="own_models:Tower"):
            call()
    sparse.train(log, tmp_path / "next", label="clicked", steps=1, warm_start={"source": run})
    assert "own_models" not in sys.modules


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": "own_models:Missing"}, "cannot load"),
        ({"name": "os:system"}, "not a subclass"),
        ({"name": "own_models:WrongOutputShape"}, "expected one logit per label"),
        ({"name": "own_models:Tower", "options": {"depth": 2}}, "depth"),
        ({"name": "masknet", "cross_layers": 2}, "a setting of dcnv2"),
        ({"options": {"hidden": 2}}, "a setting of module:Class, not deepfm"),
    ],
)
def test_train_with_invalid_model_raises(tmp_path, model, message):
    with pytest.raises(UserError, match=message):
        sparse.train(create_click_log(200), tmp_path / "run", label="clicked", steps=1, model=model)
