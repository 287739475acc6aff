"""Models with edge cases for partitioning, and the jobs that the tests run on workers."""

import copy
import dataclasses
import itertools
import os
import signal

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError

from recloop import core, pipe
from recloop.core import workers

TOTAL_STEPS = 14


class Lambda(nn.Module):
    def __init__(self, function, submodule=None):
        super().__init__()
        self.function = function
        self.submodule = submodule

    def forward(self, x):
        return self.function(x) if self.submodule is None else self.function(x, self.submodule)


def generate_regression_batch(batch_size):
    return torch.randn(batch_size, 4), torch.randn(batch_size, 2)


def build_mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.SiLU(), nn.Linear(6, 2))


# Each case is a model of five layers, a batch generator and a loss function.


def build_mlp_case():
    return build_mlp(), generate_regression_batch, nn.MSELoss()


def build_in_place_case():
    """Stages start with in-place layers, and some have no parameters."""
    relu = nn.LeakyReLU(inplace=True)
    model = nn.Sequential(relu, nn.Linear(4, 6), relu, nn.Linear(6, 2), nn.ELU(inplace=True))
    return model, generate_regression_batch, nn.MSELoss(reduction="sum")


def build_frozen_case():
    model, generate_batch, loss_fn = build_mlp_case()
    model[0].requires_grad_(False)
    return model, generate_batch, loss_fn


def build_nested_case():
    """Activations with IDs, floats without gradients, non-tensors and transposed tensors."""
    model = nn.Sequential(
        Lambda(
            lambda x, f: (x[1], x[0].abs(), {"h": f(x[0]).t(), "n": 2, "no": None}), nn.Linear(4, 6)
        ),
        Lambda(lambda x, f: [x[0], x[1], x[2]["h"] * x[2]["n"] + f(x[0]).t()], nn.Embedding(5, 6)),
        Lambda(lambda x: (x[0] > 2, x[2].t().view(-1).view(-1, 6) * x[1][:, :1])),
        nn.Identity(),
        Lambda(lambda x, f: f(x[1]) + x[0][:, None], nn.Linear(6, 2)),
    )

    def generate_batch(batch_size):
        features = torch.randn(batch_size, 4)
        ids = torch.randint(5, (batch_size,))
        return features, ids, torch.randn(batch_size, 2)

    return model, generate_batch, nn.MSELoss()


def build_tied_case():
    """Tied weights, class weights, and a micro-batch whose targets are all ignored."""
    shared = nn.Linear(6, 6)
    model = nn.Sequential(nn.Embedding(7, 6), shared, nn.Tanh(), shared, nn.Linear(6, 7))
    model[4].weight = model[0].weight

    def generate_batch(batch_size):
        target = torch.randint(7, (batch_size,))
        target[1:6] = -100
        return torch.randint(7, (batch_size,)), target

    return model, generate_batch, nn.CrossEntropyLoss(torch.rand(7) + 0.5)


def build_transformer_case():
    settings = pipe.LanguageModelSettings(
        layers=2, width=8, feed_forward=8, heads=2, dropout=0, tied=True
    )
    model = pipe.language_model(9, settings)

    def generate_batch(batch_size):
        return tuple(torch.randint(9, (2, batch_size, 3 + batch_size % 4)))

    return nn.Sequential(*model[:3], model[3:5], model[5]), generate_batch, pipe.next_word_loss


CASE_BUILDERS = [
    build_mlp_case,
    build_in_place_case,
    build_frozen_case,
    build_nested_case,
    build_tied_case,
    build_transformer_case,
]


def gather_weights(task):
    return task.gather_weights() if isinstance(task, pipe.StageTask) else task.model.state_dict()


def assert_matches_unsplit_model(build_case, task_class, split, **options):
    """Compare steps with the unsplit model, on divisible and indivisible batch sizes."""
    torch.manual_seed(0)
    model, generate_batch, loss_fn = build_case()
    reference = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    reference_optimizer = torch.optim.SGD(reference.parameters(), 0.05, momentum=0.9)
    update = core.UpdateSettings(clip_norm=0.3)
    task = task_class(model, optimizer, loss_fn, split, update=update, **options)
    for batch_size in (12, 10, 1, 12):
        batch = generate_batch(batch_size)
        *inputs, target = batch
        inputs = copy.deepcopy(inputs[0] if len(inputs) == 1 else tuple(inputs))
        reference_optimizer.zero_grad()
        expected_loss = loss_fn(reference(inputs), target)
        expected_loss.backward()
        expected_norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        reference_optimizer.step()

        evaluation = core.evaluate(task, [batch])
        train_loss = task.train_step(batch).loss.item()
        actual = [train_loss, evaluation["loss"], task.statistics()["grad_norm"]]
        expected = [expected_loss.item(), expected_loss.item(), expected_norm.item()]
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)
        assert evaluation["rows"] == batch_size
        pairs = zip(model.parameters(), reference.parameters(), strict=True)
        for parameter, reference_parameter in pairs:
            if parameter.numel():
                expected_grad = reference_parameter.grad
                torch.testing.assert_close(parameter.grad, expected_grad, check_device=False)
    torch.testing.assert_close(gather_weights(task), reference.state_dict(), check_device=False)


def check_stage_task_cases(balances):
    """Return the number of configurations that were checked."""
    checked_count = 0
    configurations = itertools.product(
        enumerate(CASE_BUILDERS), balances, (1, 3, 4), ("gpipe", "1f1b")
    )
    for (case_index, build_case), balance, micro_batch_count, schedule in configurations:
        if schedule == "1f1b" and micro_batch_count < len(balance):
            continue
        recompute = ["never", "always", "except_last"][(case_index + micro_batch_count) % 3]
        split = pipe.Split(
            balance=balance, micro_batches=micro_batch_count, schedule=schedule, recompute=recompute
        )
        try:
            assert_matches_unsplit_model(build_case, pipe.StageTask, split)
        except Exception as error:
            error.add_note(f"{build_case.__name__}: {split}")
            raise
        checked_count += 1
    return checked_count


def build_stateful_model():
    """Return a model with dropout, running statistics and tied weights."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, 4), nn.Dropout(0.2), nn.BatchNorm1d(4),
        nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 2),
    )  # fmt: skip
    model[3].weight = model[0].weight
    return model


def build_stateful_task(task_class, balance, **split_options):
    model = build_stateful_model()
    param_groups = [
        {"params": model[:3].parameters()},
        {"params": [model[3].bias, *model[5].parameters()], "lr": 0.02},
    ]
    optimizer = torch.optim.AdamW(param_groups, lr=0.01, eps=1e-3)
    options = {
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        "metrics": {"mse": MeanSquaredError()},
        "update": core.UpdateSettings(clip_value=0.2),
    }
    if task_class is core.ModuleTask:
        return task_class(model, optimizer, nn.MSELoss(), **options)
    split = pipe.Split(balance=balance, micro_batches=3, **split_options)
    return task_class(model, optimizer, nn.MSELoss(), split, **options)


@dataclasses.dataclass
class SigkillLogger:
    kill_step: int

    def log(self, step, values):
        if step == self.kill_step:
            os.kill(os.getpid(), signal.SIGKILL)

    def start(self, step): ...

    def close(self): ...


def fit_stateful_model(
    task_class, balance, out, steps, *, loggers=(), warm_start=None, stopping=None, **split_options
):
    """Return the `FitResult` and the final weights."""
    task = build_stateful_task(task_class, balance, **split_options)
    torch.manual_seed(1 + workers.get_rank())  # each rank gets different data and shuffling
    dataset = TensorDataset(*generate_regression_batch(57))
    settings = core.LoopSettings(
        steps=steps,
        eval_every_steps=4,
        stopping=stopping or {},
        checkpoint={"every_steps": 3},
        log={"every_steps": 1, "progress": False, "weights": ["5.*"]},
    )
    loader = DataLoader(dataset, 12, shuffle=True)
    valid = DataLoader(dataset, 20)
    result = core.fit(
        task, loader, settings, valid=valid, out=out, loggers=loggers, warm_start=warm_start
    )
    return result, gather_weights(task)


def get_error_message(function):
    try:
        function()
    except (core.UserError, core.RunError) as error:
        return str(error)
    return "no error"


def build_sgd_task(task_class, model, balance, *, loss_fn=None, update=None, **split_options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    split = pipe.Split(balance=balance, **split_options)
    return task_class(model, optimizer, loss_fn or nn.MSELoss(), split, update=update)


def run_two_stage_job():
    results = {"checked_count": check_stage_task_cases([[2, 3], [4, 1]])}
    batch = generate_regression_batch(8)

    def build_task(balance=(2, 3), model=None, **options):
        return build_sgd_task(pipe.StageTask, model or build_mlp(), balance, **options)

    batch_norm = nn.BatchNorm1d(4)
    invalid_calls = {
        "1f1b": lambda: build_task(micro_batches=1, schedule="1f1b"),
        "stage_count": lambda: build_task([1, 1, 3]),
        "split_mismatch": lambda: build_task([2, 3] if workers.get_rank() else [3, 2]),
        "shared_batch_norm": lambda: build_task([1, 1], nn.Sequential(batch_norm, batch_norm)),
        "fp16": lambda: build_task(update=core.UpdateSettings(precision="fp16")),
    }
    errors = {name: get_error_message(call) for name, call in invalid_calls.items()}
    results["errors"] = errors

    torch.manual_seed(workers.get_rank())
    model, generate_batch, loss_fn = build_tied_case()
    task = build_task(model=model, loss_fn=loss_fn)
    task.train_step(generate_batch(12))
    results["tied_weights"] = task.gather_weights()
    results["local_numels"] = [parameter.numel() for parameter in model.parameters()]
    errors["model_reuse"] = get_error_message(lambda: build_task(model=model))
    errors["state_dict"] = get_error_message(model.state_dict)

    task = build_task()
    results["weights_before_nan"] = task.gather_weights()
    errors["nan"] = get_error_message(lambda: task.train_step((batch[0], batch[1] * torch.nan)))
    results["weights_after_nan"] = task.gather_weights()

    model = build_frozen_case()[0]
    task = build_task(model=model)
    task.train_step(batch)
    model.requires_grad_(True)
    task.train_step(batch)
    results["unfrozen_gradient"] = model[0].weight.grad

    torch.manual_seed(0)
    model = build_mlp()
    batch = generate_regression_batch(8)
    with torch.autocast("cpu", torch.bfloat16):
        results["bf16_reference_loss"] = nn.MSELoss()(model(batch[0]), batch[1]).item()
    task = build_task(model=model, update=core.UpdateSettings(precision="bf16"))
    results["bf16_loss"] = task.train_step(batch).loss.item()

    plan = pipe.profile(build_mlp(), batch, loss=nn.MSELoss(), time_budget_s=0).plan(2)
    results["plans"] = workers.gather(plan)
    return results


def run_three_stage_job(count_path):
    """Check all cases, then fail with a stage whose output shape depends on the data."""
    count_path.write_text(str(check_stage_task_cases([[2, 1, 2]])))
    dynamic_slice = Lambda(lambda x: x[:, : int(x[0, 0])])
    model = nn.Sequential(nn.ReLU(), dynamic_slice, nn.Linear(2, 2))
    task = build_sgd_task(pipe.StageTask, model, [1, 1, 1])
    task.train_step((torch.tensor([[2.0, 0], [1, 0]]), torch.zeros(2, 2)))


def save_runs_until_killed(directory):
    def fit_run(name, steps, **options):
        out = directory / name
        return fit_stateful_model(pipe.StageTask, [2, 4], out, steps, schedule="1f1b", **options)

    results = {"complete": fit_run("complete", TOTAL_STEPS), "partial": fit_run("partial", 7)}
    # Maximizing the error forces early stopping.
    stopping = {"metric": "mse", "goal": "max", "patience": 2}
    results["early_stopped"] = fit_run("early_stopped", TOTAL_STEPS, stopping=stopping)
    results["early_stopped_in_memory"] = fit_stateful_model(
        pipe.StageTask, [2, 4], None, TOTAL_STEPS, stopping=stopping
    )
    task = build_stateful_task(pipe.StageTask, [4, 2])
    core.WarmStart(directory / "complete", optimizer=True).apply(task)
    weights = task.gather_weights()
    results["warm_started"] = weights, task.updater.state_dict()["optimizers"]["main"]["state"]
    torch.save(results, directory / f"results-{workers.get_rank()}")
    fit_run("killed", TOTAL_STEPS, loggers=[SigkillLogger(8)])
