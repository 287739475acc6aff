"""The layers on the CPU kernels, compared with their PyTorch fallbacks."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recloop.sparse import MLP
from recloop.sparse.kernels.cpu.simd import HAS_BF16_GEMM
from recloop.sparse.models.layers.elementwise import addcmul_pooled, concat_features
from recloop.sparse.models.layers.interaction import compute_fm_terms, compute_pairwise_interaction

SIZES = st.sampled_from([1, 2, 5, 16, 17, 63, 64, 65, 130, 530])


def compute_output_and_gradients(function, inputs, parameters=()):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*inputs)
    output_grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [output, *torch.autograd.grad(output, [*inputs, *parameters], output_grad)]


def assert_matches_float64(function, reference, inputs, parameters=(), reference_parameters=()):
    """Compare with float64, which selects PyTorch, and bit for bit with a single-threaded run."""
    results = compute_output_and_gradients(function, inputs, parameters)
    reference_inputs = [tensor.double() for tensor in inputs]
    references = compute_output_and_gradients(reference, reference_inputs, reference_parameters)
    for actual, expected in zip(results, references, strict=True):
        scale = max(expected.abs().max().item(), 1) if expected.numel() else 1
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-5 * scale)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    single_threaded_results = compute_output_and_gradients(function, inputs, parameters)
    torch.set_num_threads(thread_count)
    torch.testing.assert_close(single_threaded_results, results, rtol=0, atol=0)


@settings(max_examples=80)
@given(
    st.lists(SIZES, min_size=2, max_size=4), SIZES, st.sampled_from(["relu", "silu"]), st.booleans()
)
def test_mlp_matches_float64_reference(sizes, batch_size, activation, activate_last):
    torch.manual_seed(0)
    mlp = MLP(sizes, activation, activate_last=activate_last)
    reference = copy.deepcopy(mlp).double()
    inputs = [torch.randn(sizes[0], batch_size).t()]
    assert_matches_float64(mlp, reference, inputs, [*mlp.parameters()], [*reference.parameters()])


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_mlp_activation_on_extreme_inputs_matches_pytorch(activation):
    mlp = MLP([1, 1], activation, activate_last=True)
    mlp.load_state_dict({"layers.0.weight": torch.ones(1, 1), "layers.0.bias": torch.zeros(1)})
    x = torch.cat([torch.linspace(-200, 200, 4001), torch.tensor([torch.nan, 1e30, torch.inf])])
    expected = getattr(torch.nn.functional, activation)(x)
    torch.testing.assert_close(
        mlp(x[:, None])[:, 0], expected, rtol=1e-6, atol=1e-20, equal_nan=True
    )


def test_mlp_second_forward_before_backward_preserves_saved_activations():
    mlp = MLP([64, 256, 1])
    first_input = torch.randn(512, 64)
    second_input = torch.randn(512, 64)
    expected = torch.autograd.grad(mlp(first_input).sum(), mlp.parameters())
    outputs = [mlp(first_input), mlp(second_input)]
    torch.testing.assert_close(torch.autograd.grad(outputs[0].sum(), mlp.parameters()), expected)


def test_mlp_with_wrong_input_size_raises():
    with pytest.raises(ValueError, match=r"expects an input of shape \(B, 4\).*got \(3, 5\)"):
        MLP([4, 2])(torch.zeros(3, 5))


@pytest.mark.skipif(not HAS_BF16_GEMM, reason="needs AVX-512's bf16 instructions")
@settings(max_examples=40)
@given(SIZES, SIZES, SIZES)
def test_mlp_under_bf16_autocast_rounds_large_operands_and_accumulates_in_float32(
    batch_size, in_features, out_features
):
    def round_operand(matrix):
        return (matrix.bfloat16() if min(in_features, out_features) >= 32 else matrix).double()

    torch.manual_seed(0)
    mlp = MLP([in_features, out_features])
    x = torch.randn(batch_size, in_features, requires_grad=True)
    weight, bias = mlp.parameters()
    output_grad = torch.randn(batch_size, out_features)
    with torch.autocast("cpu", torch.bfloat16):
        output = mlp(x)
    actual = [output, *torch.autograd.grad(output, [x, weight, bias], output_grad)]
    x, weight, rounded_grad = map(round_operand, (x, weight, output_grad))
    expected = [x @ weight.T + bias, rounded_grad @ weight, rounded_grad.T @ x, output_grad.sum(0)]
    expected = [tensor.float() for tensor in expected]
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


@settings(max_examples=80)
@given(st.integers(0, 40), st.sampled_from([1, 3, 16, 24, 33, 64, 70]), st.integers(1, 9))
def test_pairwise_interaction_matches_float64_reference(feature_count, embedding_dim, batch_size):
    interaction = partial(compute_pairwise_interaction, embedding_dim=embedding_dim)
    torch.manual_seed(0)
    dense = torch.randn(batch_size, embedding_dim)
    pooled = torch.randn(batch_size, feature_count * embedding_dim)
    assert_matches_float64(interaction, interaction, [dense, pooled])


def test_pairwise_interaction_with_different_batch_sizes_raises():
    with pytest.raises(ValueError, match="same batch size"):
        compute_pairwise_interaction(torch.zeros(3, 4), torch.zeros(2, 8), 4)


@given(SIZES, st.integers(1, 3))
def test_fm_terms_match_float64_reference(batch_size, label_count):
    torch.manual_seed(0)
    inputs = [torch.randn(batch_size, 5 * 24), torch.randn(label_count, 5)]
    assert_matches_float64(compute_fm_terms, compute_fm_terms, inputs)


def test_concat_features_matches_torch_cat():
    inputs = [torch.randn(300, 0), torch.randn(300, 3), torch.randn(70, 300).t()]
    assert_matches_float64(concat_features, lambda *matrices: torch.cat(matrices, dim=1), inputs)


def test_addcmul_pooled_with_reused_inputs_matches_torch_addcmul():
    def apply_twice(addcmul, x, gate):
        return addcmul(addcmul(x, x, gate), x, gate) * 2

    inputs = [torch.randn(300, 70), torch.randn(70, 300).t()]
    assert_matches_float64(
        partial(apply_twice, addcmul_pooled), partial(apply_twice, torch.addcmul), inputs
    )
