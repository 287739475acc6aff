import pytest

import jobs
from jobs import create_loop_settings, read_logged_values, wait_until
from recloop.core import RunError, RunFolder, fit, watch
from recloop.core.observability.loggers import read_json_lines


def test_watch_after_restart_matches_trainer_metrics(tmp_path, start):
    def read_evaluated_keys():
        return [(line["step"], line["partition"]) for line in read_json_lines(log_path)]

    def iter_batches_with_restart():
        for step, batch in enumerate(batches):
            if step == 3:
                wait_until(lambda: len(read_evaluated_keys()) == 2)
                first_watcher.kill()
                first_watcher.join()
                with log_path.open("a") as file:
                    file.write('{"step": 4, "parti')
                restarted_watchers.append(start(jobs.run_watcher, run, max_batches=2))
            yield batch

    run = tmp_path / "run"
    restarted_watchers = []
    batches = list(jobs.create_shuffled_loader())
    log_path = run / "evaluations.jsonl"
    first_watcher = start(jobs.run_watcher, run, max_batches=2)
    loop_settings = create_loop_settings(steps=7, eval_every_steps=2, eval_max_batches=2)
    loop_settings = loop_settings.replace({"checkpoint": {"every_steps": 2, "keep": 9}})
    fit(
        jobs.create_stochastic_task(),
        iter_batches_with_restart(),
        loop_settings,
        valid=jobs.create_partitions(),
        out=run,
    )
    restarted_watchers[0].join(60)
    assert restarted_watchers[0].exitcode == 0
    assert read_evaluated_keys() == [(step, name) for step in (2, 4, 6, 7) for name in "ab"]
    for name in "ab":
        lines = [line for line in read_json_lines(log_path) if line["partition"] == name]
        assert [line["loss"] for line in lines] == read_logged_values(run, f"{name}/loss")
        assert {line["rows"] for line in lines} == {16}


def test_watch_without_new_checkpoint_times_out(tmp_path):
    def create_evaluation():
        return jobs.create_stochastic_task(), jobs.create_partitions()

    with (
        RunFolder(tmp_path).acquire_trainer_lock(),
        pytest.raises(RunError, match="never had a checkpoint"),
    ):
        watch(tmp_path, create_evaluation, timeout_s=0)
    fit(
        jobs.create_stochastic_task(),
        jobs.create_shuffled_loader(),
        create_loop_settings(steps=2),
        out=tmp_path,
    )
    RunFolder(tmp_path).set_status("running")  # as a killed trainer leaves it
    result = watch(tmp_path, create_evaluation, timeout_s=0.3)
    assert (result["ended_by"], len(result["evaluations"])) == ("timeout", 2)
