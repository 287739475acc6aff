import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs import create_loop_settings, create_shuffled_loader, create_stochastic_task
from recloop.core import UserError, fit
from recloop.core.checkpoint import serialization

STATE_KEYS = st.text("a/$[0]", max_size=3) | st.integers(0, 2)


STATE_TREES = st.recursive(
    st.none() | st.floats(allow_nan=False) | st.integers() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(STATE_KEYS, inner),
    max_leaves=8,
)


@settings(max_examples=60)
@given(STATE_TREES)
def test_encode_state_plain_values_round_trip_through_json(value):
    assert (
        serialization.decode_state(
            json.loads(json.dumps(serialization.encode_state(value, {}))), {}
        )
        == value
    )


def test_fit_unserializable_state_fails_before_training(tmp_path):
    task = create_stochastic_task()
    task.updater.schedulers[0].hook = print
    with pytest.raises(UserError, match="schedulers"):
        fit(task, create_shuffled_loader(), create_loop_settings(steps=5), out=tmp_path)
    assert task.updater.steps == 0
