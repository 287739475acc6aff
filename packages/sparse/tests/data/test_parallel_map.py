import pytest

from recloop.sparse.data.parallel_map import ordered_map


def test_ordered_map_yields_results_before_an_iterator_error():
    def generate_items():
        yield from range(5)
        raise KeyError

    results = []
    with pytest.raises(KeyError):
        results.extend(ordered_map(str, generate_items(), 16))
    assert results == list("01234")
