import copy

import pytest
import torch

from recloop.core import UserError
from recloop.sparse import Bags, EmbeddingTables, Table, TableOptimizer


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("invalid_id", [-1, 7, 2**32 + 1, -(2**63)])
def test_lookup_and_step_with_out_of_range_id_name_the_feature(use_kernels, invalid_id):
    module = EmbeddingTables([Table("user", 99, 4), Table("item", 7, 4)], use_kernels=use_kernels)
    optimizer = TableOptimizer(module, lr=1)
    initial_weights = module.flat_weights.clone()
    with pytest.raises(UserError, match=f"'item' has id {invalid_id}, .* 0 to 6"):
        module(Bags.one_hot(torch.tensor([[98, 6], [0, invalid_id]])))

    bags = Bags.one_hot(torch.tensor([[98, 6], [0, 0]]))
    optimizer.lookup(bags).sum().backward()
    bags.ids[3] = invalid_id
    with pytest.raises(UserError, match="'item'"):
        optimizer.step()
    assert module.flat_weights.equal(initial_weights)


@pytest.mark.parametrize("offsets", [[], [0, 2], [1, 1, 2], [0, 3, 2], [0, 1, 3], [0, -1, 2]])
def test_lookup_with_invalid_offsets_raises(offsets):
    module = EmbeddingTables([Table("a", 3, 4), Table("b", 3, 4)])
    with pytest.raises(UserError, match="offsets"):
        module(Bags(torch.tensor([0, 1]), torch.tensor(offsets, dtype=torch.int64)))


def test_lookup_with_unapplied_gradient_raises():
    optimizer = TableOptimizer(EmbeddingTables([Table("a", 3, 4)]), lr=1)
    bags = Bags.one_hot(torch.tensor([[1]], dtype=torch.int32))
    optimizer.lookup(bags).sum().backward()
    with pytest.raises(UserError, match="once per step"):
        optimizer.lookup(bags)


def test_lookup_after_cast_to_float64_uses_reference_backend():
    module = EmbeddingTables([Table("a", 3, 4)])
    bags = Bags.one_hot(torch.tensor([[1]]))
    expected = module(bags).double()
    assert module.kernels == "numba"
    assert module.double().kernels == "pytorch"
    torch.testing.assert_close(module(bags), expected, rtol=0, atol=0)


def test_initial_weights_depend_only_on_seed_table_name_and_row():
    small_table = EmbeddingTables([Table("a", 10, 3)], seed=1).weights()["a"]
    large_tables = EmbeddingTables([Table("b", 9000, 3), Table("a", 9000, 3)], seed=1).weights()
    assert large_tables["a"][:10].equal(small_table)
    assert not large_tables["b"][:10].equal(small_table)
    assert not EmbeddingTables([Table("a", 10, 3)], seed=2).weights()["a"].equal(small_table)
    assert large_tables["a"].std().item() == pytest.approx(0.01 / 3**0.5, rel=0.02)


def test_state_dict_has_one_key_per_table_and_loads_strictly():
    source = EmbeddingTables([Table("a.x", 3, 2), Table("b", 4, 5)])
    target = EmbeddingTables(source.tables, seed=1)
    assert list(source.state_dict()) == ["a.x.weight", "b.weight"]
    target.load_state_dict(copy.deepcopy(source).state_dict())
    assert target.flat_weights.equal(source.flat_weights)
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*a\.x.*shape"):
        target.load_state_dict({"b.weight": torch.zeros(1, 5)})
