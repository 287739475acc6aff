"""The example TorchRec model under several plans, with recloop's sharder and with TorchRec's."""

import shutil

import own_torchrec_model as example
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchmetrics.classification import BinaryAUROC
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recloop import core
from recloop.core import workers
from recloop.core.distributed.sharded_tensor import copy_into
from recloop.sparse.sharded import Sharder, TorchRecTask

STEP_COUNT = 12
LEARNING_RATE = 0.3
PLANS = {
    "table-wise": {"users": table_wise(0), "products": table_wise(1)},
    "all on rank 1": {"users": table_wise(1), "products": table_wise(1)},
    "row-wise mean": {"users": table_wise(0), "products": row_wise()},
    "row-wise sum": {"users": row_wise(), "products": table_wise(1)},
    "column-wise": dict.fromkeys(["users", "products"], column_wise([0, 0, 1, 0])),
}


def create_unsharded_model():
    torch.manual_seed(0)
    model = example.Ranker()
    configs = model.tables.embedding_bag_configs()
    model.tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("cpu"))
    return model


def create_task(optimizer_type, plan_name, sharder_class=Sharder, **task_options):
    """Return a task with the initial weights of `create_unsharded_model`."""
    model = example.Ranker()
    planning_sharder = Sharder({"optimizer": EmbOptimType.EXACT_SGD})
    module_plan = construct_module_sharding_plan(
        model.tables, PLANS[plan_name], planning_sharder, device_type="cpu"
    )
    for sharding in module_plan.values():
        sharding.compute_kernel = "fused"
    fused_params = {"optimizer": optimizer_type, "learning_rate": LEARNING_RATE, "eps": 1e-3}
    model = DistributedModelParallel(
        model, plan=ShardingPlan({"tables": module_plan}), sharders=[sharder_class(fused_params)]
    )
    for name, weight in create_unsharded_model().state_dict().items():
        copy_into(model.state_dict()[name], weight)
    dense_optimizer = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: torch.optim.SGD(parameters, LEARNING_RATE, momentum=0.5),
    )
    optimizer = CombinedOptimizer([model.fused_optimizer, dense_optimizer])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    return TorchRecTask(
        model, optimizer, example.compute_loss_and_scores, scheduler=scheduler, **task_options
    )


def fit_task(task, output_directory, step_count=STEP_COUNT, valid=None):
    settings = core.LoopSettings(steps=step_count, eval_every_steps=5, log={"progress": False})
    batches = example.SyntheticClicks(range(100))
    return core.fit(task, batches, settings, valid=valid, out=output_directory)


def run_two_rank_jobs(directory):
    """Return the results of the run that resumes under another plan, and of the example."""
    for plan_name in PLANS:
        fit_task(create_task(EmbOptimType.EXACT_SGD, plan_name), directory / plan_name)

    rowwise_adagrad = EmbOptimType.EXACT_ROWWISE_ADAGRAD
    torchrec_task = create_task(rowwise_adagrad, "table-wise", EmbeddingBagCollectionSharder)
    fit_task(torchrec_task, directory / "torchrec")
    fit_task(create_task(rowwise_adagrad, "row-wise mean"), directory / "recloop")

    fit_task(create_task(EmbOptimType.ADAM, "table-wise"), directory / "uninterrupted")
    fit_task(create_task(EmbOptimType.ADAM, "row-wise mean"), directory / "resumed", step_count=7)
    # Rank 0 has no validation batches, and rank 1 has three.
    validation_batches = list(example.SyntheticClicks(range(3 * workers.get_rank())))
    task = create_task(EmbOptimType.ADAM, "all on rank 1", metrics={"auc": BinaryAUROC()})
    resumed_result = fit_task(task, directory / "resumed", valid=validation_batches)

    example_directory = directory / "example"
    example.train_model(example_directory, 40)
    workers.run_on_rank_zero(lambda: shutil.copytree(example_directory, directory / "example copy"))
    return resumed_result, example.train_model(example_directory, 80)
