"""Train a custom TorchRec model with recloop's kernels and training loop.

    python examples/own_torchrec_model.py runs/custom --workers 2

Repeating the command resumes the run, also with a different number of workers.
"""

import argparse
import functools

import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchmetrics.classification import BinaryAUROC
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recloop import core
from recloop.core import workers
from recloop.sparse.sharded import Sharder, TorchRecTask

USER_COUNT = 200
ITEM_COUNT = 300
EMBEDDING_DIM = 16
BATCH_SIZE = 240
MAX_HISTORY_LENGTH = 4
FEATURE_NAMES = ["user", "item", "history"]


class Ranker(nn.Module):
    """An MLP over one dense feature and three pooled embeddings."""

    def __init__(self):
        super().__init__()
        configs = [
            torchrec.EmbeddingBagConfig(
                name="users",
                num_embeddings=USER_COUNT,
                embedding_dim=EMBEDDING_DIM,
                feature_names=["user"],
            ),
            torchrec.EmbeddingBagConfig(
                name="products",
                num_embeddings=ITEM_COUNT,
                embedding_dim=EMBEDDING_DIM,
                feature_names=["item", "history"],
                pooling=torchrec.PoolingType.MEAN,
            ),
        ]
        self.tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        input_dim = 1 + len(FEATURE_NAMES) * EMBEDDING_DIM
        self.layers = nn.Sequential(nn.Linear(input_dim, 64), nn.SiLU(), nn.Linear(64, 1))

    def forward(self, batch):
        pooled = self.tables(batch.sparse_features)
        inputs = torch.cat([batch.dense_features, *(pooled[name] for name in FEATURE_NAMES)], dim=1)
        return self.layers(inputs).squeeze(1)


def generate_local_batch(seed):
    """Return this rank's slice of the global batch that `seed` determines."""
    generator = torch.Generator().manual_seed(seed)
    local_slice = workers.share(BATCH_SIZE)
    id_shape = (BATCH_SIZE, 2 + MAX_HISTORY_LENGTH)
    ids = torch.randint(USER_COUNT * ITEM_COUNT, id_shape, generator=generator)[local_slice]
    price, noise = torch.rand(2, BATCH_SIZE, generator=generator)[:, local_slice]
    user = ids[:, 0] % USER_COUNT
    item = ids[:, 1] % ITEM_COUNT
    clicked = noise < 0.1 + 0.4 * (user % 2) + 0.4 * price * (item % 3 == 0)

    history_lengths = user % (MAX_HISTORY_LENGTH + 1)
    history_mask = torch.arange(MAX_HISTORY_LENGTH) < history_lengths[:, None]
    history = ids[:, 2:][history_mask] % ITEM_COUNT
    lengths = torch.cat([torch.ones_like(user), torch.ones_like(item), history_lengths]).int()
    sparse_features = torchrec.KeyedJaggedTensor(
        FEATURE_NAMES, torch.cat([user, item, history]), lengths=lengths
    )
    return Batch(price[:, None], sparse_features, clicked.long())


class SyntheticClicks:
    """One batch per seed."""

    # The global batches do not depend on the world size, so a run may resume with another.
    suits_any_worker_count = True

    def __init__(self, seeds):
        self.seeds = seeds

    def __iter__(self):
        for seed in self.seeds:
            yield generate_local_batch(seed)


def compute_loss_and_scores(model, batch):
    logits = model(batch)
    loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels.float())
    return loss, (logits.sigmoid(), batch.labels)


def create_task():
    torch.manual_seed(0)
    fused_params = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.05}
    # The only change to the TorchRec code: `Sharder` replaces `EmbeddingBagCollectionSharder`.
    model = DistributedModelParallel(Ranker(), sharders=[Sharder(fused_params)])
    dense_optimizer = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: torch.optim.Adam(parameters, lr=0.003),
    )
    optimizer = CombinedOptimizer([model.fused_optimizer, dense_optimizer])
    return TorchRecTask(model, optimizer, compute_loss_and_scores, metrics={"auc": BinaryAUROC()})


def train_model(output_directory, step_count):
    with core.group_of_one():  # TorchRec requires a process group even with one worker
        return core.fit(
            create_task(),
            SyntheticClicks(range(10, 10**6)),
            core.LoopSettings(steps=step_count),
            valid=SyntheticClicks(range(10)),
            out=output_directory,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    job = functools.partial(train_model, arguments.output_directory, arguments.steps)
    result = core.launch(job, core.LaunchSettings(workers=arguments.workers))
    print(f"AUC {result.evaluation['valid']['auc']:.4f} after {result.steps} steps")
