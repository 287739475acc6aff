"""Fashion-MNIST training on each worker, with recloop's loop or the PyTorch tutorial's.

Both loops read the same images in the same order, so they end with the same loss.
"""

import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchmetrics.classification import MulticlassAccuracy

from recloop.bench import record, turns
from recloop.bench.datasets.fashion_mnist import Images
from recloop.bench.harness.sample_collector import label_peaks
from recloop.bench.harness.worker_api import get_peak_bytes, synchronize_gpus
from recloop.bench.suites.loop import build_mlp
from recloop.core import LogSettings, LoopSettings, ModuleTask, evaluate, fit, workers

LEARNING_RATE = 1e-3
_STEPS_PER_INTERVAL = 50
_EVALUATION_BATCH_SIZE = 1000
Batch = tuple[Tensor, Tensor]
BatchTimer = Callable[[Iterator[Batch]], Iterator[Batch]]


@dataclasses.dataclass(frozen=True)
class LaunchWorkload:
    train: Images
    test: Images
    epochs: int
    batch_size: int
    """The global batch size."""
    on_gpu: bool = False
    on_cluster: bool = False
    fused_layers: bool = True
    """Whether recloop's loop uses recloop's fused layers instead of `nn.Linear`."""

    def iterate_samplers(self) -> Iterator[DistributedSampler[int]]:
        """Yield this rank's sampler for each epoch."""
        dataset = cast(Dataset[int], self.train.labels)  # the sampler needs only its length
        sampler = DistributedSampler[int](dataset, workers.get_world_size(), workers.get_rank())
        for epoch in range(self.epochs):
            sampler.set_epoch(epoch)
            yield sampler

    @property
    def local_batch_size(self) -> int:
        return self.batch_size // workers.get_world_size()


def _normalize_pixels(pixels: Tensor) -> Tensor:
    return pixels.flatten(1).float().div_(255)


def train_with_recloop(
    workload: LaunchWorkload, model: nn.Module, device: torch.device, time_batches: BatchTimer
) -> None:
    """Keep all images in one device tensor, and convert them a batch at a time."""
    pixels, labels = (torch.tensor(array, device=device) for array in workload.train)
    labels = labels.long()
    batches = (
        (_normalize_pixels(pixels.index_select(0, indices)), labels.index_select(0, indices))
        for sampler in workload.iterate_samplers()
        for indices in torch.tensor(list(sampler), device=device).split(workload.local_batch_size)
    )
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, fused=True)
    task = ModuleTask(model, optimizer, nn.functional.cross_entropy)
    fit(task, time_batches(batches), LoopSettings(epochs=1, log=LogSettings(progress=False)))


class _PilDataset(Dataset[tuple[Tensor, int]]):
    """Converts each sample through a PIL image, like torchvision's dataset with `ToTensor`."""

    def __init__(self, images: Images) -> None:
        from PIL import Image

        self._pixels, self._labels = map(torch.tensor, images)
        self._to_image = Image.fromarray

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self._to_image(self._pixels[index].numpy())
        pixels = torch.from_numpy(np.array(image)).view(image.height, image.width, 1)
        return pixels.permute(2, 0, 1).contiguous().float().div(255), int(self._labels[index])


def train_with_tutorial_loop(
    workload: LaunchWorkload, model: nn.Module, device: torch.device, time_batches: BatchTimer
) -> None:
    images = _PilDataset(workload.train)
    loaders = (
        DataLoader(images, workload.local_batch_size, sampler=sampler)
        for sampler in workload.iterate_samplers()
    )
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for pixels, labels in time_batches(itertools.chain.from_iterable(loaders)):
        loss = nn.functional.cross_entropy(model(pixels.to(device).flatten(1)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


class _IntervalTimer:
    """Groups batches into timed intervals, the first of which is the warm-up."""

    def __init__(self, workload: LaunchWorkload) -> None:
        steps = workload.epochs * -(-len(workload.train.labels) // workload.batch_size)
        self._steps_per_interval = min(_STEPS_PER_INTERVAL, steps // 2)
        self._interval_count = -(-steps // self._steps_per_interval) - 1
        self.examples = 0
        self.time_s = 0.0

    def __call__(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for index in turns(self._interval_count, warm_up=1):
            if index == 1:
                self.examples = 0
                start_time = time.perf_counter()
            for batch in itertools.islice(batches, self._steps_per_interval):
                self.examples += len(batch[1])
                yield batch
        synchronize_gpus()
        self.time_s = time.perf_counter() - start_time


def _evaluate_model(model: nn.Module, test: Images) -> dict[str, object]:
    """Evaluate a disjoint shard of the test images on each rank."""
    pixels, labels = (torch.tensor(array[workers.share(len(array))]) for array in test)
    batches = (
        tensor.split(_EVALUATION_BATCH_SIZE)
        for tensor in (_normalize_pixels(pixels), labels.long())
    )
    metrics = {"accuracy": MulticlassAccuracy(10, average="micro")}
    unused_optimizer = torch.optim.SGD(model.parameters())
    task = ModuleTask(model, unused_optimizer, nn.functional.cross_entropy, metrics=metrics)
    scores = evaluate(task, zip(*batches, strict=True))
    return {"loss": scores["loss"], "accuracy": scores["accuracy"], "test_rows": scores["rows"]}


def _build_model(fused: bool) -> nn.Module:
    reference_model = build_mlp()
    if not fused:
        return reference_model
    from recloop.sparse import MLP

    model = MLP((784, 512, 512, 10), "relu")
    for parameter, reference_parameter in zip(
        model.parameters(), reference_model.parameters(), strict=True
    ):
        parameter.data = reference_parameter.data
    return model


def run_job(train: Callable[..., None], workload: LaunchWorkload) -> dict[str, object]:
    device = torch.device("cuda", torch.cuda.current_device()) if workload.on_gpu else "cpu"
    model = _build_model(workload.fused_layers and train is train_with_recloop).to(device)
    timer = _IntervalTimer(workload)
    is_distributed = workers.get_world_size() > 1
    wrapped_model = nn.parallel.DistributedDataParallel(model) if is_distributed else model
    train(workload, wrapped_model, device, timer)
    values = _evaluate_model(model, workload.test)
    values["examples"] = workers.all_reduce_floats([timer.examples])[0]
    if not workload.on_cluster:
        record()  # updates the peak memory to include evaluation
        return values
    # A cluster's workers cannot reach the harness, so they are never suspended and time themselves.
    return values | {
        "train_time_s": max(workers.gather(timer.time_s)),
        "peak_bytes": label_peaks(workers.gather(get_peak_bytes())),
        "nodes": workers.gather(_get_node_id()),
    }


def _get_node_id() -> str:
    from recloop.bench.suites.launch.ray_cluster import NODE_ID_VARIABLE

    if NODE_ID_VARIABLE in os.environ:
        return os.environ[NODE_ID_VARIABLE]
    import ray

    return ray.get_runtime_context().get_node_id()
