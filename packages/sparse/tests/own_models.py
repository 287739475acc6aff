"""Custom models, which tests load by `module:Class` path."""

import torch
from torch import nn


class Tower(nn.Module):
    def __init__(self, inputs, hidden=8):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(inputs.total, hidden), nn.Tanh(), nn.Linear(hidden, inputs.labels)
        )

    def forward(self, numbers, pooled):
        return self.layers(torch.cat([numbers, pooled], dim=1))


class WrongOutputShape(Tower):
    def forward(self, numbers, pooled):
        return pooled
