import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from recloop.core import SharedBatches


@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 3))
def test_shared_batches_any_dataset_yields_each_row_once(row_count, batch_size, epoch):
    tensor_loader, list_loader = (
        SharedBatches(dataset, batch_size, seed=1)
        for dataset in (
            TensorDataset(torch.arange(row_count)),
            [(row,) for row in range(row_count)],
        )
    )
    tensor_loader.set_epoch(epoch)
    list_loader.set_epoch(epoch)
    order = [batch[0].tolist() for batch in tensor_loader]
    assert order == [batch[0].tolist() for batch in list_loader] and len(order) == len(
        tensor_loader
    )
    assert sorted(row for batch in order for row in batch) == list(range(row_count))
    list_loader.set_epoch(epoch + 1)
    assert [batch[0].tolist() for batch in tensor_loader] == [
        batch[0].tolist() for batch in list_loader
    ]
