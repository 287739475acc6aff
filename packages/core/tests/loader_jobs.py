"""Datasets in an importable module, as `forkserver` DataLoader workers require."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset


class AugmentedDataset(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset
        self.read_count = 0

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        self.read_count += 1
        inputs, target = self.dataset[index]
        return inputs + torch.rand(4) + random.random() + np.random.rand(), target  # noqa: NPY002
