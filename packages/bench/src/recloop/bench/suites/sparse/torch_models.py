"""The workloads' dense models in reference PyTorch, with parameters in recloop's order.

Each maps dense features [B, 13] and pooled embeddings [B, F, D] to logits [B, 1].
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from recloop.bench.suites.sparse.workloads import NUMBER_INPUTS, Workload

_MASK_BLOCK_COUNT = 3
_MASK_BLOCK_OUT_FEATURES = 64


def _build_relu_mlp(sizes: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_features, out_features in itertools.pairwise(sizes):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers)


def _build_bottom_mlp(workload: Workload) -> nn.Module:
    return _build_relu_mlp((NUMBER_INPUTS, *workload.bottom, workload.width))


def _build_top_mlp(workload: Workload, in_features: int) -> nn.Module:
    return _build_relu_mlp((in_features, *workload.top, 1))[:-1]


class DLRM(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        vector_count = len(workload.rows) + 1
        self.pairs = torch.triu_indices(vector_count, vector_count, offset=1)
        self.bottom = _build_bottom_mlp(workload)
        self.top = _build_top_mlp(workload, workload.width + self.pairs.shape[1])

    def forward(self, dense_features: Tensor, pooled: Tensor) -> Tensor:
        bottom_output = self.bottom(dense_features)
        vectors = torch.cat([bottom_output[:, None], pooled], dim=1)
        return self.top(torch.cat([bottom_output, self.select_pairs(vectors @ vectors.mT)], dim=1))

    def select_pairs(self, products: Tensor) -> Tensor:
        return products[:, self.pairs[0], self.pairs[1]]


class IndexSelectDLRM(DLRM):
    """For `torch.compile`: one flat index makes the backward pass a one-dimensional scatter."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.flat_pairs = self.pairs[0] * (len(workload.rows) + 1) + self.pairs[1]

    def select_pairs(self, products: Tensor) -> Tensor:
        return products.flatten(1).index_select(1, self.flat_pairs)


class DCNv2(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.bottom = _build_bottom_mlp(workload)
        input_dim = (len(workload.rows) + 1) * workload.width
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(input_dim, rank, bias=False), nn.Linear(rank, input_dim))
            for rank in [workload.rank] * workload.cross_layers
        )
        self.top = _build_top_mlp(workload, input_dim)

    def forward(self, dense_features: Tensor, pooled: Tensor) -> Tensor:
        x0 = torch.cat([self.bottom(dense_features)[:, None], pooled], dim=1).flatten(1)
        x = x0
        for cross in self.crosses:
            x = torch.addcmul(x, x0, cross(x))
        return self.top(x)


class DeepFM(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.slopes = nn.Parameter(torch.zeros(NUMBER_INPUTS, 1))
        self.importance = nn.Parameter(torch.ones(1, len(workload.rows)))
        self.top = _build_top_mlp(workload, NUMBER_INPUTS + len(workload.rows) * workload.width)

    def forward(self, dense_features: Tensor, pooled: Tensor) -> Tensor:
        weighted = pooled * self.importance.T
        pairs = (weighted.sum(dim=1).square() - weighted.square().sum(dim=1))[:, 1:].sum(dim=1)
        fm_logits = pooled.sum(dim=1)[:, 0] + pairs / 2 / pooled.shape[1] ** 0.5
        deep_logits = self.top(torch.cat([dense_features, pooled.flatten(1)], dim=1))
        return deep_logits + dense_features @ self.slopes + fm_logits[:, None]


class _MaskBlock(nn.Module):
    def __init__(self, in_features: int, rank: int) -> None:
        super().__init__()
        self.mask = _build_relu_mlp((in_features, rank, in_features))[:-1]
        out_features = _MASK_BLOCK_OUT_FEATURES
        self.hidden = nn.Sequential(
            nn.Linear(in_features, out_features), nn.LayerNorm(out_features), nn.ReLU()
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.hidden(torch.addcmul(x, x, self.mask(x)))


class MaskNet(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        in_features = NUMBER_INPUTS + len(workload.rows) * workload.width
        self.blocks = nn.ModuleList(
            _MaskBlock(in_features, workload.rank) for _ in range(_MASK_BLOCK_COUNT)
        )
        self.top = _build_top_mlp(workload, _MASK_BLOCK_COUNT * _MASK_BLOCK_OUT_FEATURES)

    def forward(self, dense_features: Tensor, pooled: Tensor) -> Tensor:
        x = torch.cat([dense_features, pooled.flatten(1)], dim=1)
        return self.top(torch.cat([block(x) for block in self.blocks], dim=1))


MODELS = {"dlrm": DLRM, "dcnv2": DCNv2, "deepfm": DeepFM, "masknet": MaskNet}
