"""Balances and plans against brute-force search and closed-form results."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recloop import core, pipe


def enumerate_balances(layer_count, stage_count):
    for boundaries in itertools.combinations(range(1, layer_count), stage_count - 1):
        yield np.diff([0, *boundaries, layer_count]).tolist()


def sum_by_stage(costs, balance):
    bounds = itertools.pairwise([0, *itertools.accumulate(balance)])
    return [sum(costs[start:stop]) for start, stop in bounds]


@given(st.lists(st.integers(0, 9) | st.floats(0, 1e9), min_size=1, max_size=9), st.data())
def test_balance_matches_brute_force(costs, data):
    stage_count = data.draw(st.integers(1, len(costs)))
    balance = pipe.balance(costs, stage_count)
    candidates = list(enumerate_balances(len(costs), stage_count))
    assert balance in candidates
    candidate_costs = [sum_by_stage(costs, candidate) for candidate in candidates]
    optimal_cost = min(map(max, candidate_costs))
    stage_costs = sum_by_stage(costs, balance)
    assert max(stage_costs) == optimal_cost
    ties = [candidate for candidate in candidate_costs if max(candidate) == optimal_cost]
    assert np.square(stage_costs).sum() == pytest.approx(min(np.square(ties).sum(axis=1)))


LAYER_COSTS = st.builds(pipe.LayerCost, st.just("layer"), *[st.integers(0, 9)] * 8)


def compute_reference_costs(profile, balance, schedule):
    """Yield each stage's cost under every criterion, summed layer by layer."""
    count = profile.micro_batches
    bounds = itertools.pairwise([0, *itertools.accumulate(balance)])
    for stage_index, (start, stop) in enumerate(bounds):
        layers = profile.layers[start:stop]
        stored_count = min(count, len(balance) - stage_index) if schedule == "1f1b" else count
        boundaries = [index for index in (start, stop) if 0 < index < len(profile.layers)]
        memory = sum(x.state_bytes + stored_count * x.activation_bytes for x in layers)
        memory += count * sum(profile.layers[index - 1].output_bytes for index in boundaries)
        memory += max(x.scratch_bytes for x in layers)
        time_s = sum(count * (x.forward_s + x.backward_s) + x.update_s for x in layers)
        yield {"time": time_s, "memory": memory, "count": len(layers)}


@given(
    st.lists(LAYER_COSTS, min_size=1, max_size=7),
    st.sampled_from(["time", "memory", "count"]),
    st.sampled_from(["gpipe", "1f1b"]),
    st.data(),
)
def test_plan_with_memory_cap_matches_brute_force(layers, criterion, schedule, data):
    stage_count = data.draw(st.integers(1, min(len(layers), 4)))
    caps = data.draw(st.lists(st.integers(30, 200), min_size=stage_count, max_size=stage_count))
    profile = pipe.Profile(layers, micro_batches=4)
    costs_by_balance = {
        tuple(balance): list(compute_reference_costs(profile, balance, schedule))
        for balance in enumerate_balances(len(layers), stage_count)
    }
    feasible_costs = {
        balance: max(stage[criterion] for stage in stages)
        for balance, stages in costs_by_balance.items()
        if all(stage["memory"] <= cap for stage, cap in zip(stages, caps, strict=True))
    }
    if not feasible_costs:
        with pytest.raises(core.UserError, match="even the minimum-memory split"):
            profile.plan(stage_count, criterion, memory_cap_bytes=caps, schedule=schedule)
        return
    plan = profile.plan(stage_count, criterion, memory_cap_bytes=caps, schedule=schedule)
    assert feasible_costs[tuple(plan.balance)] == min(feasible_costs.values())
    expected = [(stage["time"], stage["memory"]) for stage in costs_by_balance[tuple(plan.balance)]]
    assert [(stage.busy_s, stage.memory_bytes) for stage in plan.stages] == expected


@given(st.integers(1, 5), st.integers(5, 9), st.sampled_from(["gpipe", "1f1b"]))
def test_plan_with_equal_stages_matches_bubble_formula(stage_count, micro_batch_count, schedule):
    layers = [pipe.LayerCost(str(i), forward_s=1, backward_s=2) for i in range(stage_count)]
    plan = pipe.Profile(layers, micro_batch_count).plan(stage_count, schedule=schedule)
    slot_count = micro_batch_count + stage_count - 1
    assert plan.step_s == 3 * slot_count
    assert plan.idle_share == pytest.approx((stage_count - 1) / slot_count)


@pytest.fixture
def three_layer_profile():
    layers = [
        pipe.LayerCost(name, 0.001, backward_s, state_bytes=10**6, activation_bytes=10**6)
        for name, backward_s in zip("abc", [0.001, 0.001, 0.003], strict=True)
    ]
    return pipe.Profile(layers, 4)


def test_plan_str_lists_stages_and_step_time(three_layer_profile):
    text = str(three_layer_profile.plan(2))
    assert [line.split() for line in text.splitlines()[1:3]] == [
        ["0", "16.0", "10.0", "2:", "a", "to", "b"],
        ["1", "16.0", "5.0", "1:", "c"],
    ]
    assert text.endswith("gpipe: 23.0 ms a step, 30% idle")


@pytest.mark.parametrize(
    ("recompute", "busy_s", "memory_bytes"), [("always", 0.024, 4e6), ("except_last", 0.022, 6e6)]
)
def test_plan_with_recompute_trades_time_for_memory(
    three_layer_profile, recompute, busy_s, memory_bytes
):
    stage = three_layer_profile.plan([2, 1], recompute=recompute).stages[0]
    assert (stage.busy_s, stage.memory_bytes) == pytest.approx((busy_s, memory_bytes))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda p: p.plan(4), "3 layers cannot make 4 stages"),
        (lambda p: p.plan(0), "cannot make 0 stages"),
        (lambda p: p.plan([3, 0]), "greater than 0"),
        (lambda p: p.plan([1, 1]), "has 2 layers"),
        (lambda p: p.plan(2, "size"), "by='size' is invalid"),
        (lambda p: p.plan(3, schedule="1f1b"), "micro_batches=2 for 3 stages"),
        (lambda p: p.plan(2, memory_cap_bytes=[1, 2, 3]), "a number or a list of 2"),
        (lambda p: p.plan([2, 1], memory_cap_bytes=5), r"\[2, 1\], is over the memory cap"),
        (lambda p: pipe.balance([1, float("nan")], 1), "finite"),
        (lambda p: pipe.balance([1, float("inf")], 1), "finite"),
        (lambda p: pipe.balance([1, -1], 1), "non-negative"),
    ],
)
def test_plan_with_invalid_arguments_raises_user_error(invalid_call, message):
    with pytest.raises(core.UserError, match=message):
        invalid_call(pipe.Profile([pipe.LayerCost("layer", state_bytes=4)] * 3, 2))
