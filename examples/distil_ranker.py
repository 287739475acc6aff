"""Train a large ranking model on clicks, freeze it, and distil it into a small one.

    python examples/distil_ranker.py runs/distil --zero 3 --workers 2

The student learns mostly from the teacher's scores for unlabeled user-item pairs. This example
calls `Engines.step` directly instead of `core.fit`, and saves tagged checkpoints.
"""

import argparse
import functools

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss
from torch.utils.data import TensorDataset
from torchmetrics.functional.classification import binary_auroc

from recloop import core
from recloop.engines import Engine, Engines, EngineSettings

USER_COUNT = 200
ITEM_COUNT = 200
LATENT_DIM = 4
TRAIN_ROW_COUNT = 40_000
VALIDATION_ROW_COUNT = 5000


class Ranker(nn.Module):
    def __init__(self, embedding_dim):
        super().__init__()
        self.users = nn.Embedding(USER_COUNT, embedding_dim)
        self.items = nn.Embedding(ITEM_COUNT, embedding_dim)
        nn.init.normal_(self.users.weight, std=0.1)
        nn.init.normal_(self.items.weight, std=0.1)

    def forward(self, user_ids, item_ids):
        return (self.users(user_ids) * self.items(item_ids)).sum(1)


def generate_clicks(row_count):
    """Return user IDs, item IDs, click labels and the IDs of additional unlabeled items."""
    user_ids = torch.randint(USER_COUNT, (row_count,))
    item_ids = torch.randint(ITEM_COUNT, (row_count,))
    user_factors = torch.randn(USER_COUNT, LATENT_DIM)
    item_factors = torch.randn(ITEM_COUNT, LATENT_DIM)
    logits = (user_factors[user_ids] * item_factors[item_ids]).sum(1)
    labels = torch.bernoulli(logits.sigmoid())
    return user_ids, item_ids, labels, torch.randint(ITEM_COUNT, (row_count,))


def compute_loss(engines, batch, name):
    user_ids, item_ids, labels, unlabeled_item_ids = batch
    teacher = engines["teacher"]
    student = engines["student"]
    if name == "teacher":
        return None if teacher.frozen else log_loss(teacher(user_ids, item_ids), labels)
    if not teacher.frozen:
        return None
    student_logits = student(user_ids, unlabeled_item_ids)
    soft_labels = teacher(user_ids, unlabeled_item_ids).sigmoid()
    distillation_loss = log_loss(student_logits, soft_labels)
    label_loss = log_loss(student(user_ids, item_ids), labels)
    return 0.1 * label_loss + distillation_loss, {"distillation_loss": distillation_loss}


def build_engine(embedding_dim, zero_stage):
    model = Ranker(embedding_dim)
    optimizer = torch.optim.AdamW(model.parameters(), 0.03, weight_decay=0.1)
    return Engine(model, optimizer, EngineSettings(zero_stage=zero_stage))


def train_and_distil(output_directory, zero_stage=0, epochs=3):
    """Return each model's validation AUC."""
    torch.manual_seed(0)
    columns = generate_clicks(TRAIN_ROW_COUNT + VALIDATION_ROW_COUNT)
    train_dataset = TensorDataset(*(column[VALIDATION_ROW_COUNT:] for column in columns))
    loader = core.SharedBatches(train_dataset, batch_size=1000)
    teacher = build_engine(32, zero_stage)
    student = build_engine(4, zero_stage)
    with Engines({"teacher": teacher, "student": student}, out=output_directory) as engines:
        for phase in "pretrained", "distilled":
            for _ in range(epochs):
                for batch in loader:
                    engines.step(compute_loss, batch)
            engines.save(tag=phase)
            teacher.freeze()
        user_ids, item_ids, labels, _ = (
            column[:VALIDATION_ROW_COUNT].to(teacher.device) for column in columns
        )
        with torch.no_grad():
            scores = {name: engine(user_ids, item_ids) for name, engine in engines.items()}
    return {name: binary_auroc(logits, labels.long()).item() for name, logits in scores.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory")
    parser.add_argument("--zero", type=int, choices=range(4), default=0)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    job = functools.partial(train_and_distil, args.output_directory, args.zero)
    print(core.launch(job, core.LaunchSettings(workers=args.workers, device="auto")))
