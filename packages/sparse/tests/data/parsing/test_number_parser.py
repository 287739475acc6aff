import numpy as np
import pyarrow as pa
import pytest

from recloop.sparse.data.parsing.number_parser import NumberParser


@pytest.mark.parametrize("last_cell", ["1", "N/A"])  # "N/A" disables the Arrow cast fast path
def test_number_parser_matches_python_float(last_cell):
    cells = ["+5", "1E3", ".5", "5.", "-Inf", "infinity", "1e999", "-1e-999", "NaN", "9" * 400]
    values = NumberParser()(pa.array([*cells, last_cell]))
    np.testing.assert_equal(values[:-1], [float(cell) for cell in cells])
