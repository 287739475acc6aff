import random

import numpy as np
import pytest
from sklearn.metrics import mean_absolute_error
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

from jobs import (
    create_dataset,
    create_stochastic_task,
)
from recloop.core import evaluate, rng_state


def test_evaluate_matches_scikit_learn_without_side_effects():
    def iter_batches():
        for batch in DataLoader(create_dataset(), 8, shuffle=True):
            random.random()
            np.random.rand()  # noqa: NPY002
            yield batch

    task = create_stochastic_task(metrics={"mae": MeanAbsoluteError()})
    task.model[1].eval()
    rng_before = rng_state.get_rng_state()
    values = evaluate(task, iter_batches())
    rng_after = rng_state.get_rng_state()
    assert rng_after["torch"].equal(rng_before["torch"])
    assert rng_after["python"] == rng_before["python"]
    assert rng_after["numpy"]["state"]["pos"] == rng_before["numpy"]["state"]["pos"]
    assert [layer.training for layer in task.model] == [True, False, True, True]
    outputs = task.model.eval()(create_dataset().tensors[0]).detach()
    assert values["mae"] == pytest.approx(mean_absolute_error(create_dataset().tensors[1], outputs))
    assert values["rows"] == 50
    assert evaluate(task, iter_batches(), max_batches=2)["rows"] == 16
