import pytest
import torch

from recloop.sparse import DLRM


def test_dlrm_output_is_independent_of_other_examples():
    model = DLRM(3, [8, 8], 8)
    dense_features = torch.randn(100, 3)
    pooled = torch.randn(100, 16)
    expected = model(dense_features[37:38], pooled[37:38])
    torch.testing.assert_close(model(dense_features, pooled)[37:38], expected)


@pytest.mark.parametrize(
    ("dense_feature_count", "embedding_dims"), [(0, [4]), (0, [2, 4]), (3, []), (3, [4, 7, 1])]
)
def test_dlrm_backward_reaches_every_input_and_parameter(dense_feature_count, embedding_dims):
    pooled = torch.randn(5, sum(embedding_dims), requires_grad=True)
    model = DLRM(dense_feature_count, embedding_dims, 4)
    model(torch.randn(5, dense_feature_count), pooled).sum().backward()
    assert pooled.grad.ne(0).all()
    assert all(parameter.grad.any() for parameter in model.parameters())
