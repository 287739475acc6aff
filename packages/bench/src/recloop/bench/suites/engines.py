"""A GAN training step under `Engines`, against a manual loop over the same DeepSpeed engines."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from recloop.bench import Benchmark, Case, turns
from recloop.core import LaunchSettings, LoopSettings, fit, launch, workers
from recloop.engines import Engine, Engines, EngineSettings, EnginesTask
from recloop.engines.backend import initialization

_NOISE_DIM = 64
_IMAGE_DIM = 784
_STEPS_PER_INTERVAL = 3
_WARM_UP_INTERVALS = 2


@dataclasses.dataclass(frozen=True)
class GanWorkload:
    """The field names are keys of the stored settings."""

    engine: EngineSettings
    width: int
    """The hidden size of both MLPs."""
    batch_size: int
    """The global batch size."""
    steps: int

    @property
    def interval_count(self) -> int:
        return -(-self.steps // _STEPS_PER_INTERVAL)

    def build_models(self) -> dict[str, nn.Module]:
        def build_mlp(in_features: int, out_features: int) -> nn.Module:
            hidden = (
                nn.Linear(in_features, self.width),
                nn.SiLU(),
                nn.Linear(self.width, self.width),
            )
            return nn.Sequential(*hidden, nn.SiLU(), nn.Linear(self.width, out_features))

        torch.manual_seed(0)
        return {"generator": build_mlp(_NOISE_DIM, _IMAGE_DIM), "critic": build_mlp(_IMAGE_DIM, 1)}

    def iterate_timed_batches(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield this rank's batches within `turns`, so that the caller's loop body is timed."""
        noise = torch.randn(_STEPS_PER_INTERVAL, self.batch_size, _NOISE_DIM)
        real = torch.rand(_STEPS_PER_INTERVAL, self.batch_size, _IMAGE_DIM)
        local_tensors = [
            tensor[:, workers.share(self.batch_size)].to(device) for tensor in (noise, real)
        ]
        pool = list(zip(*local_tensors, strict=True))
        for _ in turns(self.interval_count, warm_up=_WARM_UP_INTERVALS):
            yield from pool


def _create_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), 1e-5, fused=True)


def _compute_loss(
    models: Mapping[str, Callable[[Tensor], Tensor]], batch: tuple[Tensor, Tensor], name: str
) -> Tensor:
    noise, real = batch
    fake_logits = models["critic"](models["generator"](noise)).float()
    if name == "generator":
        return softplus(-fake_logits).mean()
    return softplus(fake_logits).mean() + softplus(-models["critic"](real).float()).mean()


def _run_manual_loop(workload: GanWorkload) -> dict[str, object]:
    """The minimal correct loop: the other model is frozen and called directly, without logging."""
    device = initialization.select_device(workload.engine.device)
    models = workload.build_models()
    with contextlib.ExitStack() as stack:
        engines = {}
        for name, model in models.items():
            config = initialization.build_deepspeed_config(workload.engine, model)
            config["managed_gradient_accumulation"] = True
            engine_context = initialization.initialize_deepspeed(
                model, _create_optimizer(model), config, device
            )
            engines[name] = stack.enter_context(engine_context)
        parameters = {name: list(model.parameters()) for name, model in models.items()}
        dtype = parameters["critic"][0].dtype
        for noise, real in workload.iterate_timed_batches(device):
            batch = noise.to(dtype), real.to(dtype)
            for name, frozen_name in ("generator", "critic"), ("critic", "generator"):
                for parameter in parameters[frozen_name]:
                    parameter.requires_grad = False
                loss = _compute_loss(
                    {name: engines[name], frozen_name: models[frozen_name]}, batch, name
                )
                engines[name].backward(loss)
                engines[name].step()
                for parameter in parameters[frozen_name]:
                    parameter.requires_grad = True
        mean_loss = workers.all_reduce_floats([loss.item()])[0] / workers.get_world_size()
        return _build_job_result(workload, mean_loss)


def _create_engines(workload: GanWorkload) -> Engines:
    models = workload.build_models().items()
    return Engines(
        {name: Engine(model, _create_optimizer(model), workload.engine) for name, model in models}
    )


def _run_engines_step(workload: GanWorkload) -> dict[str, object]:
    with _create_engines(workload) as engines:
        for batch in workload.iterate_timed_batches(engines["critic"].device):
            statistics = engines.step(_compute_loss, batch)
    return _build_job_result(workload, statistics["critic/loss"])


def _run_fit(workload: GanWorkload) -> dict[str, object]:
    class LastValuesLogger(dict[str, float]):
        start = close = lambda *_: None

        def log(self, step: int, values: Mapping[str, float]) -> None:
            self.update(values)

    with _create_engines(workload) as engines:
        settings = LoopSettings.load({"epochs": 1, "log": {"progress": False}})
        logger = LastValuesLogger()
        batches = workload.iterate_timed_batches(engines["critic"].device)
        fit(EnginesTask(engines, _compute_loss), batches, settings, loggers=[logger])
    return _build_job_result(workload, logger.get("critic/loss"))


def _build_job_result(workload: GanWorkload, loss: float | None) -> dict[str, object]:
    return {
        "loss": loss,
        "examples": workload.interval_count * _STEPS_PER_INTERVAL * workload.batch_size,
    }


def create_benchmark(workload: GanWorkload, world_size: int, with_fit: bool) -> Benchmark:
    jobs = {"by hand": _run_manual_loop, "recloop": _run_engines_step}
    if with_fit:
        jobs["recloop, in fit"] = _run_fit
    launch_settings = LaunchSettings(workers=world_size, device=workload.engine.device)
    return Benchmark(
        f"ZeRO {workload.engine.zero_stage}",
        {
            name: functools.partial(launch, functools.partial(job, workload), launch_settings)
            for name, job in jobs.items()
        },
        baseline="by hand",
        settings={
            **dataclasses.asdict(workload),
            "engine": workload.engine.model_dump(),
            "workers": world_size,
        },
        runs=3,
        precision=0.02,
        time_budget_s=30,
        warm_up_runs=0,
        concurrent_setup=workload.engine.device == "cuda" and world_size == 1,
    )


def summarize_cases(cases: list[Case]) -> dict[str, object]:
    overheads = {case.name: case.ratio("recloop", "by hand").value - 1 for case in cases}
    slowest_case = max(cases, key=lambda case: overheads[case.name])
    return {
        "overhead": overheads[slowest_case.name],
        "overhead_by_stage": overheads,
        "examples_per_s": slowest_case["recloop"].throughput.median,
        "baseline_examples_per_s": slowest_case["by hand"].throughput.median,
    }
