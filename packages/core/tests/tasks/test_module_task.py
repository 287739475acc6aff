import torch

from jobs import create_dataset, create_model, mse_loss
from recloop.core import (
    ModuleTask,
    UpdateSettings,
)


def test_train_step_nested_batch_splits_into_micro_batches():
    def forward(model, batch):
        sizes.append((len(batch["x"]), len(batch["names"])))
        return model(batch["x"]), batch["y"][0] * batch["scale"]

    model = create_model()
    sizes = []
    x, y = create_dataset(5).tensors
    optimizer = torch.optim.SGD(model.parameters())
    update = UpdateSettings(accumulate=2)
    task = ModuleTask(model, optimizer, mse_loss, update=update, forward=forward)
    task.train_step({"x": x, "y": [y], "names": list("abcde"), "scale": torch.tensor(2.0)})
    assert sizes == [(2, 2), (3, 3)]
