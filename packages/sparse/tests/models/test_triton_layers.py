"""The dense Triton kernels against plain PyTorch in float64."""

import copy

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from device_jobs import interpreted
from recloop.sparse.kernels.triton.finite_check import flag_non_finite
from recloop.sparse.kernels.triton.step_context import StepContext
from recloop.sparse.models.layers.interaction import add_shallow_terms, compute_pairwise_interaction
from recloop.sparse.models.layers.mlp import MLP
from recloop.sparse.objectives.binary import BINARY_OBJECTIVE
from recloop.sparse.training.ranking_task import create_fused_optimizer
from recloop.sparse.training.triton_optimizers import DENSE_OPTIMIZERS

DEVICES = [pytest.param("cpu", marks=interpreted), pytest.param("cuda", marks=pytest.mark.gpu)]
# The interpreter has no bf16 arithmetic.
PRECISIONS = [
    pytest.param("cpu", "fp32", marks=interpreted),
    *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("fp32", "bf16")),
]
TOLERANCES = {"fp32": 2e-5, "tf32": 5e-3, "bf16": 3e-2, "fp16": 5e-3}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def assert_matches_float64(function, module, inputs, device, precision, tolerance=None):
    """Compare `function(module, *inputs)` and all gradients, by the norm of the error."""

    def compute_results(module, inputs, step):
        inputs = [tensor.requires_grad_() for tensor in inputs]
        with step.activate() if step else torch.enable_grad():
            output = function(module, *inputs)
            upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
            output.backward(upstream.to(output))
        return [output.detach(), *(tensor.grad for tensor in [*inputs, *module.parameters()])]

    dtype = DTYPES.get(precision, torch.float32)
    input_precision = "tf32x3" if precision == "fp32" else "tf32"
    step = StepContext(torch.device(device), dtype, dtype, input_precision, overlaps_loss=True)
    on_device = [tensor.to(device, copy=True) for tensor in inputs]
    actual = compute_results(copy.deepcopy(module).to(device), on_device, step)
    expected = compute_results(module.double(), [tensor.double() for tensor in inputs], None)
    for index, (result, reference) in enumerate(zip(actual, expected, strict=True)):
        if reference is not None and reference.numel():
            assert result.shape == reference.shape
            error = (result.cpu().double() - reference).norm() / reference.norm().clamp(min=1e-9)
            assert error < (tolerance or TOLERANCES[precision]), f"result {index}"


@interpreted
@settings(max_examples=8, phases=[Phase.generate])
@given(
    st.sampled_from([1, 5, 70, 130]),
    st.lists(st.sampled_from([0, 3, 16, 45]), min_size=1, max_size=2).filter(any),
    st.lists(st.sampled_from([1, 7, 16, 80, 150]), min_size=1, max_size=3),
    st.sampled_from(["relu", "silu", None]),
    st.booleans(),
)
def test_mlp_with_any_shape_matches_float64(batch_size, parts, sizes, activation, activate_last):
    torch.manual_seed(0)
    mlp = MLP([sum(parts), *sizes], activation, activate_last=activate_last)
    inputs = [torch.randn(batch_size, size) for size in parts]
    assert_matches_float64(MLP.__call__, mlp, inputs, "cpu", "fp32")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "batch_size", "sizes", "activation"),
    [
        ("bf16", 1, [13, 7, 1], "silu"),
        ("bf16", 2047, [367, 512, 64, 1], "relu"),
        ("bf16", 16385, [479, 1024, 1024, 130], "silu"),
        ("fp16", 300, [45, 80, 16], "silu"),
        ("tf32", 9000, [367, 512, 256, 2], "silu"),
        ("fp32", 9000, [367, 512, 256, 2], "silu"),
    ],
)
def test_mlp_on_gpu_matches_float64(precision, batch_size, sizes, activation):
    torch.manual_seed(0)
    inputs = [torch.randn(batch_size, 3), torch.randn(batch_size, sizes[0] - 3)]
    # Rounding flips ReLU's derivative near 0.
    tolerance = 0.15 if activation == "relu" else None
    assert_matches_float64(
        MLP.__call__, MLP(sizes, activation), inputs, "cuda", precision, tolerance
    )


@pytest.mark.parametrize(("device", "precision"), PRECISIONS)
@pytest.mark.parametrize(("dim", "activation"), [(9, None), (48, "silu")])
def test_gated_residual_matches_float64(device, precision, dim, activation):
    torch.manual_seed(0)
    mlp = MLP([dim, 20, dim], activation)

    def apply_twice(mlp, x):
        return mlp.apply_gated_residual(mlp.apply_gated_residual(x, gate=x), gate=x)

    assert_matches_float64(apply_twice, mlp, [torch.randn(70, dim)], device, precision)


@pytest.mark.parametrize(("device", "precision"), PRECISIONS)
@pytest.mark.parametrize(("rest_count", "dim"), [(1, 3), (26, 16), (33, 128), (70, 4)])
def test_dot_interaction_matches_float64(device, precision, rest_count, dim):
    torch.manual_seed(0)

    def interact(_, vectors):
        return compute_pairwise_interaction(vectors[:, :dim], vectors[:, dim:], dim)

    inputs = [torch.randn(5, (1 + rest_count) * dim)]
    assert_matches_float64(interact, torch.nn.Module(), inputs, device, precision)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(0, 1, 4, 1), (13, 39, 16, 1), (1, 5, 6, 3)])
def test_shallow_terms_match_float64(device, shape):
    dense_count, feature_count, dim, label_count = shape
    torch.manual_seed(0)
    parameters = torch.randn(dense_count, label_count), torch.randn(label_count, feature_count)
    dense_features = torch.randn(6, dense_count)

    def add_terms(module, logits, vectors):
        return add_shallow_terms(logits, dense_features.to(logits), module[0], vectors, module[1])

    inputs = [torch.randn(6, label_count), torch.randn(6, feature_count * dim)]
    assert_matches_float64(add_terms, torch.nn.ParameterList(parameters), inputs, device, "fp32")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("shape", "is_weighted"), [((1,), False), ((2100,), True), ((9, 3), True)])
def test_binary_loss_matches_float64(device, shape, is_weighted):
    torch.manual_seed(0)
    labels, weights = torch.rand(shape).round(), torch.rand(shape[0])

    def compute_loss(_, logits):
        return BINARY_OBJECTIVE.compute_loss(
            logits, labels.to(logits), weights.to(logits) if is_weighted else None
        )

    scales = torch.tensor([1.0, 100.0]).repeat(labels.numel())[: labels.numel()].view(shape)
    inputs = [torch.randn(shape) * scales]
    assert_matches_float64(compute_loss, torch.nn.Module(), inputs, device, "fp32")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam"])
def test_dense_optimizer_matches_pytorch_and_skips_flagged_steps(device, name):
    torch.manual_seed(0)
    expected = [torch.randn(size, requires_grad=True) for size in (1, 2100, 16, 7)]
    actual = [parameter.detach().to(device, copy=True).requires_grad_() for parameter in expected]
    options = {"lr": 0.1, "weight_decay": 0.3}
    reference = create_fused_optimizer(name, expected, **options)
    optimizer = DENSE_OPTIMIZERS[name](actual, fused=True, **options)
    for is_skipped in (False, True, False, False):
        for parameter, other in zip(expected, actual, strict=True):
            parameter.grad = torch.randn_like(parameter)
            other.grad = parameter.grad.to(device)
        optimizer.found_inf = torch.tensor(float(is_skipped), device=device)
        optimizer.step()
        if not is_skipped:
            reference.step()
    torch.testing.assert_close(actual, expected, check_device=False)
    states = [instance.state_dict()["state"] for instance in (optimizer, reference)]
    torch.testing.assert_close(*states, check_device=False)
    assert type(optimizer).__name__ == type(reference).__name__


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [3e38, torch.nan, -torch.inf])
def test_flag_non_finite_sees_the_last_element_of_each_tensor(device, value):
    sizes = 1, 4096, 4097, 17
    for index in range(len(sizes)):
        tensors = [torch.ones(size, device=device) for size in sizes]
        tensors[index][-1] = value
        flag = torch.zeros((), device=device)
        flag_non_finite([*tensors, torch.ones(0, device=device)], flag)
        assert flag.item() == (value != 3e38)
