"""Simulating a pipeline schedule to predict its duration and its activation memory."""

from collections import deque
from collections.abc import Sequence

from recloop.pipe.split import Split

# The direction of a pass is also the offset of the stage that receives its result.
_FORWARD = 1
_BACKWARD = -1


def _count_warmup_passes(split: Split, stage_index: int) -> int:
    """Return the number of forward passes that a stage runs before its first backward pass."""
    return len(split.balance) - stage_index if split.schedule == "1f1b" else split.micro_batches


def count_stored_micro_batches(split: Split, stage_index: int) -> int:
    """Return the peak number of micro-batches whose activations a stage stores."""
    stored_count = split.micro_batches - split.count_recomputed()
    # The extra micro-batch is the one that is being recomputed.
    return min(_count_warmup_passes(split, stage_index), stored_count + 1, split.micro_batches)


def _build_pass_queue(split: Split, stage_index: int) -> deque[tuple[int, int]]:
    """Return a stage's passes in execution order, as (direction, micro-batch index)."""
    warmup_count = _count_warmup_passes(split, stage_index)
    queue = deque((_FORWARD, index) for index in range(warmup_count))
    for index in range(split.micro_batches):
        queue.append((_BACKWARD, index))
        if index + warmup_count < split.micro_batches:
            queue.append((_FORWARD, index + warmup_count))
    return queue


def simulate_schedule(
    split: Split,
    forward_s: Sequence[float],
    backward_s: Sequence[float],
    send_s: Sequence[float],
    time_ratios: Sequence[float],
) -> float:
    """Return the time in seconds at which the last backward pass ends.

    Args:
        split: The stages and the schedule.
        forward_s: Each stage's forward time for one micro-batch.
        backward_s: Each stage's backward time for one micro-batch.
        send_s: Each stage's time to transfer one micro-batch's output.
        time_ratios: Measured timing jitter, applied cyclically with a different phase per stage.
    """
    stage_count = len(split.balance)
    queues = [_build_pass_queue(split, stage_index) for stage_index in range(stage_count)]
    recomputed_count = split.count_recomputed()
    clock_s = [0.0] * stage_count
    end_times_s: dict[tuple[int, int, int], float] = {}
    while any(queues):
        for stage_index, queue in enumerate(queues):
            while queue:
                direction, index = queue[0]
                sender = stage_index - direction
                if 0 <= sender < stage_count:
                    if (sender, direction, index) not in end_times_s:
                        break
                    # A transfer starts when both the sender and the receiver are ready.
                    ready_s = max(clock_s[stage_index], end_times_s[sender, direction, index])
                    clock_s[stage_index] = ready_s + send_s[min(stage_index, sender)]
                compute_s = backward_s[stage_index] if direction == _BACKWARD else 0
                if direction == _FORWARD or index < recomputed_count:
                    compute_s += forward_s[stage_index]
                ratio_index = index + stage_index * len(time_ratios) // stage_count
                clock_s[stage_index] += compute_s * time_ratios[ratio_index % len(time_ratios)]
                end_times_s[stage_index, direction, index] = clock_s[stage_index]
                queue.popleft()
    return max(clock_s)
