import pytest
import torch

from jobs import create_model
from recloop.core import (
    ScheduleSettings,
    WarmupDecay,
)


def test_warmup_decay_linear_matches_expected_learning_rates():
    optimizer = torch.optim.SGD(create_model().parameters(), 2.0)
    schedule = ScheduleSettings(warmup_steps=2, decay="linear", total_steps=6, final_ratio=0.2)
    scheduler = WarmupDecay(optimizer, schedule)
    learning_rates = []
    for _ in range(8):
        learning_rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert learning_rates == pytest.approx([1, 2, 1.6, 1.2, 0.8, 0.4, 0.4, 0.4])
