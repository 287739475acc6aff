import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from recloop.sparse import ClickMetrics
from recloop.sparse.metrics import exact_auc

ROW = st.tuples(
    st.integers(-3, 3), st.booleans(), st.sampled_from([0, 0.5, 1, 3]), st.integers(0, 3)
)


def compute_metrics(*columns, labels=("y",), batch_count=3):
    metrics = ClickMetrics(labels)
    chunked_columns = [torch.tensor(column).chunk(batch_count) for column in columns]
    for batch in zip(*chunked_columns, strict=True):
        metrics.update(*batch)
    return metrics.compute()


def compute_reference_auc(labels, scores, weights):
    has_both_classes = weights[labels].any() and weights[~labels].any()
    return roc_auc_score(labels, scores, sample_weight=weights) if has_both_classes else None


@settings(max_examples=60)
@given(st.lists(ROW, min_size=1), st.sampled_from([2, 1000]))
def test_click_metrics_with_weights_and_groups_match_scikit_learn(rows, buffer_rows):
    logits, labels, weights, groups = map(np.array, zip(*rows, strict=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact_auc, "_BUFFER_ROWS", buffer_rows)
        values = compute_metrics(logits * 1.0, labels, weights * 1.0, groups)
    assert set(values.pop("undefined", ())) == {key for key in values if values[key] is None}
    expected = dict.fromkeys(values)
    scores = 1 / (1 + np.exp(-logits))
    options = {"sample_weight": weights, "labels": [False, True]}
    if weights.any():
        expected["logloss"] = log_loss(labels, scores, **options)
    if weights[labels].any():
        expected["calibration"] = (weights @ scores) / (weights @ labels)
    if (overall_auc := compute_reference_auc(labels, scores, weights)) is not None:
        constant = np.full(len(rows), np.average(labels, weights=weights))
        ratio = expected["logloss"] / log_loss(labels, constant, **options)
        expected |= {"auc": overall_auc, "normalised_entropy": ratio}
        expected["relative_cross_entropy"] = 100 * (1 - ratio)
    group_aucs = []
    group_weights = []
    for group in set(groups):
        mask = groups == group
        if (
            group_auc := compute_reference_auc(labels[mask], scores[mask], weights[mask])
        ) is not None:
            group_aucs.append(group_auc)
            group_weights.append(weights[mask].sum())
    if group_aucs:
        expected["grouped_auc"] = np.average(group_aucs, weights=group_weights)
    assert values == pytest.approx(expected)


def test_click_metrics_when_undefined_report_reason():
    assert compute_metrics([0.0, 1.0], [0, 0])["undefined"]["auc"] == "no row is positive"
    assert (
        compute_metrics([np.nan, 1.0], [0, 1])["undefined"]["logloss"]
        == "the scores are not finite"
    )
    reasons = compute_metrics([0.0, 1.0], [0, 1], [1.0, 1.0], [1, 2])["undefined"]
    assert reasons == {"grouped_auc": "no group has both classes"}


def test_click_metrics_with_multiple_labels_report_per_label_and_mean():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(50, 2))
    labels = rng.random((50, 2)) < 0.4
    values = compute_metrics(logits, labels, labels=("a", "b"))
    label_aucs = [roc_auc_score(labels[:, index], logits[:, index]) for index in range(2)]
    assert [values["a/auc"], values["b/auc"], values["auc"]] == pytest.approx(
        [*label_aucs, np.mean(label_aucs)]
    )
    labels[:, 1] = True
    values = compute_metrics(logits, labels, labels=("a", "b"))
    assert (values["auc"], values["undefined"]["auc"]) == (None, "b: no row is negative")
