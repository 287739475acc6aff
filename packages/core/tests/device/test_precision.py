import torch

from jobs import create_dataset, create_model, mse_loss
from recloop.core import (
    ModuleTask,
    UpdateSettings,
)


def test_tf32_is_enabled_only_during_train_step():
    model = create_model()
    tf32_flags = []
    model.register_forward_hook(lambda *_: tf32_flags.append(torch.backends.cuda.matmul.allow_tf32))
    update = UpdateSettings(precision="tf32")
    task = ModuleTask(model, torch.optim.SGD(model.parameters()), mse_loss, update=update)
    task.train_step(create_dataset()[:])
    task.eval_step(create_dataset()[:])
    assert tf32_flags == [True, False]
