"""Each local backend against the PyTorch reference, and against `torch.optim`."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from device_jobs import BACKENDS, TRITON
from recloop.core import UserError
from recloop.core.workers import use_threads
from recloop.sparse import Bags, EmbeddingTables, Table, TableOptimizer
from recloop.sparse.embeddings.backends.selection import select_backend

OPTIMIZER_TYPES = ["sgd", "adagrad", "rowwise_adagrad", "adam"]
DEVICE_BACKENDS = BACKENDS[2:]
TABLE_ARGUMENTS = st.tuples(
    st.sampled_from([1, 2, 17, 300, 70_000]),
    st.sampled_from([1, 3, 8, 16, 17, 33, 64, 65, 131]),
    st.sampled_from(["sum", "mean"]),
)


@st.composite
def draw_tables(draw):
    """Draw the table of each feature. Some features share a table, with another pooling mode."""
    table_arguments = draw(st.lists(TABLE_ARGUMENTS, min_size=1, max_size=4))
    tables = [Table(f"t{index}", *arguments) for index, arguments in enumerate(table_arguments)]
    shared_tables = draw(st.lists(st.sampled_from(tables), max_size=2))
    mean_pooled = [Table(table.name, table.rows, table.width, "mean") for table in shared_tables]
    return draw(st.permutations([*tables, *mean_pooled]))


def create_random_bags(tables, batch_size, max_length, rng):
    lengths = rng.integers(0, max_length + 1, (len(tables), batch_size))
    ids = []
    for table, id_count in zip(tables, lengths.sum(axis=1), strict=True):
        candidates = rng.integers(0, table.rows, 1 + id_count // 2)  # forces duplicate ids
        ids.append(rng.choice(candidates, id_count))
    return Bags.from_lengths(torch.tensor(np.concatenate(ids)), torch.tensor(lengths))


def train_tables(tables, optimizer_type, batch_size, max_length, seed, step_count=3, **options):
    """Return each step's output, and the final weights and optimizer state."""
    module = EmbeddingTables(tables, init_scale=1, **options)
    optimizer = TableOptimizer(module, optimizer_type, lr=0.1, eps=1e-3)
    rng = np.random.default_rng(seed)
    outputs = []
    for _ in range(step_count):
        pooled = optimizer.lookup(create_random_bags(tables, batch_size, max_length, rng))
        outputs.append(pooled.detach())
        pooled.backward(torch.tensor(rng.normal(size=pooled.shape), dtype=torch.float32).to(pooled))
        optimizer.step()
    return outputs, module.weights(), optimizer.get_moments()


@pytest.mark.parametrize("optimizer_type", OPTIMIZER_TYPES)
@settings(max_examples=40)
@given(
    tables=draw_tables(),
    batch_size=st.sampled_from([1, 2, 7, 150]),
    max_length=st.sampled_from([0, 1, 4, 30]),
    seed=st.integers(0, 99),
)
def test_numba_backend_with_any_thread_count_matches_reference(
    optimizer_type, tables, batch_size, max_length, seed
):
    case = (tables, optimizer_type, batch_size, max_length, seed)
    actual = train_tables(*case)
    expected = train_tables(*case, use_kernels=False)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    with use_threads(1):
        torch.testing.assert_close(train_tables(*case), actual, rtol=0, atol=0)


@pytest.mark.parametrize("backend", DEVICE_BACKENDS)
@pytest.mark.parametrize("optimizer_type", OPTIMIZER_TYPES)
@settings(max_examples=6, phases=[Phase.generate])  # the interpreter is too slow for shrinking
@given(
    tables=draw_tables(),
    batch_size=st.sampled_from([2, 7, 1]),
    max_length=st.sampled_from([4, 1, 9, 0]),
    seed=st.integers(0, 99),
)
def test_device_backend_with_random_tables_matches_reference(
    backend, optimizer_type, tables, batch_size, max_length, seed
):
    case = (tables, optimizer_type, batch_size, max_length, seed)
    actual = train_tables(*case, step_count=2, **backend)
    expected = train_tables(*case, step_count=2, use_kernels=False)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer_type", OPTIMIZER_TYPES)
@pytest.mark.parametrize(
    "embedding_dims", [(16, 16, 16), (128, 128, 128), (3, 131, 8), (1024, 4, 260)]
)
def test_triton_backend_with_hot_rows_is_deterministic(optimizer_type, embedding_dims):
    table_arguments = zip(
        "abc", (1, 5, 70_000), embedding_dims, ("mean", "sum", "sum"), strict=True
    )
    case = ([Table(*arguments) for arguments in table_arguments], optimizer_type, 2500, 30, 0)
    backend = {"use_kernels": "triton", "device": "cuda"}
    actual = train_tables(*case, **backend)
    torch.testing.assert_close(actual, train_tables(*case, **backend), rtol=0, atol=0)
    # A sum of thousands of gradients depends on the order, and Adam divides by sums near 0.
    expected = train_tables(*case)
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=3e-2, check_device=False)


@pytest.mark.parametrize("backend", TRITON)
def test_triton_backend_with_row_spanning_chunk_groups_sums_exactly(backend, monkeypatch):
    from recloop.sparse.kernels.triton import segment_reduce

    is_interpreted = "device" not in backend
    if is_interpreted:  # with two chunks per group, few ids need several reduction rounds
        monkeypatch.setitem(vars(segment_reduce.CHUNKS_PER_GROUP), "value", 2)
    use_counts = torch.tensor([5, 11, 32, 1, 150, 0, 25, 16]) * (1 if is_interpreted else 997)
    ids = torch.arange(8).repeat_interleave(use_counts)
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    module = EmbeddingTables([Table("t", 8, 3)], init_scale=0, **backend)
    optimizer = TableOptimizer(module, "sgd", lr=1)
    gradient = (torch.arange(len(ids) * 3.0) % 7).view(-1, 3)  # sums of integers are exact
    optimizer.lookup(Bags.one_hot(ids[:, None])).backward(gradient.to(module.flat_weights.device))
    optimizer.step()
    assert module.weights()["t"].cpu().equal(-torch.zeros(8, 3).index_add_(0, ids, gradient))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize(
    ("optimizer_type", "torch_optimizer_class", "options"),
    [
        ("sgd", torch.optim.SGD, {}),
        ("adagrad", torch.optim.Adagrad, {"eps": 1e-8}),
        ("adam", torch.optim.SparseAdam, {}),
    ],
)
def test_table_optimizer_on_any_backend_matches_torch_optim(
    backend, pooling, optimizer_type, torch_optimizer_class, options
):
    tables = [Table("t", 30, 5, pooling)]
    module = EmbeddingTables(tables, init_scale=1, **backend)
    weight = module.weights()["t"]
    embedding_bag = torch.nn.EmbeddingBag.from_pretrained(
        weight.cpu().clone(),
        freeze=False,
        mode=pooling,
        sparse=optimizer_type == "adam",
        include_last_offset=True,
    )
    table_optimizer = TableOptimizer(module, optimizer_type, lr=0.05)
    torch_optimizer = torch_optimizer_class(embedding_bag.parameters(), 0.05, **options)
    rng = np.random.default_rng(0)
    for _ in range(5):
        bags = create_random_bags(tables, 6, 4, rng)
        table_optimizer.lookup(bags).sin().sum().backward()
        embedding_bag(*bags).sin().sum().backward()
        for optimizer in (table_optimizer, torch_optimizer):
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(weight.cpu(), embedding_bag.weight.detach())


@pytest.mark.parametrize("backend", DEVICE_BACKENDS)
def test_device_backend_with_out_of_range_id_raises_before_copy(backend):
    module = EmbeddingTables([Table("user", 99, 4), Table("item", 7, 4)], **backend)
    with pytest.raises(UserError, match="'item' has id 4294967297"):  # 1 after a cast to int32
        module(Bags.one_hot(torch.tensor([[98, 2**32 + 1]], device=module.flat_weights.device)))


@pytest.mark.parametrize(
    ("kernels", "sharded", "expected"),
    [("recloop", False, "numba"), ("pytorch", False, "pytorch"), ("recloop", True, "sharded")],
)
def test_select_backend_on_cpu_follows_settings(kernels, sharded, expected):
    assert select_backend(kernels, torch.device("cpu"), [4], sharded=sharded) == expected
