"""Ray and torchrun through the command line. Each test runs in an isolated network namespace."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jobs import is_running, read_logged_values, wait_until
from sharded_jobs import assert_same, train, write_log

pytest.importorskip("torchrec")

ROOT = Path(__file__).parent.parent
OFFLINE_TOOL = ROOT / "tools/offline"
BIN_DIRECTORY = Path(sys.executable).parent
TRAIN_ARGS = (
    "train log.csv --label clicked --list tags:| --categorical device --batch-size 64 --json"
)
TRAIN_ARGS = [
    *TRAIN_ARGS.split(),
    "--weight",
    "worth",
    "--out",
    "run",
    "--set",
    "log.progress=false",
]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    if subprocess.run([OFFLINE_TOOL, "true"]).returncode:
        pytest.skip("network namespaces are not available")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "packages/core/tests"), prepend=os.pathsep)
    monkeypatch.setenv("PATH", f"{BIN_DIRECTORY}:{os.environ['PATH']}")
    write_log(tmp_path / "log.csv")


def start_offline(*command):
    return subprocess.Popen([OFFLINE_TOOL, *command], stdout=subprocess.PIPE, text=True)


def list_descendants(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in threads for child in path.read_text().split()]
    return [
        *children,
        *(descendant for child in children for descendant in list_descendants(child)),
    ]


def iter_listening_addresses(pid):
    lines = [Path(f"/proc/{pid}/net/{protocol}").read_text() for protocol in ("tcp", "tcp6")]
    for fields in (line.split() for text in lines for line in text.splitlines()[1:]):
        if fields[3] == "0A":
            words = bytes.fromhex(fields[1].partition(":")[0])
            packed = b"".join(
                words[offset : offset + 4][::-1] for offset in range(0, len(words), 4)
            )
            address = ipaddress.ip_address(packed)
            yield getattr(address, "ipv4_mapped", None) or address


def read_command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_text()


def test_ray_killed_worker_restarts_and_listens_only_on_loopback(tmp_path):
    pytest.importorskip("ray")
    limit_options = ["--steps", "400", "--checkpoint-every", "20", "--set", "embeddings.eps=1e-5"]
    driver = start_offline(
        "recbench", *TRAIN_ARGS, *limit_options, "--workers", "2", "--launcher", "ray"
    )
    wait_until(
        lambda: read_logged_values(tmp_path / "run") or driver.poll() is not None, timeout_s=200
    )
    pids = list_descendants(driver.pid)
    os.kill(max(pid for pid in pids if "RayTrainWorker" in read_command_line(pid)), signal.SIGKILL)
    assert all(address.is_loopback for address in iter_listening_addresses(pids[0]))
    # The Ray head must have the launcher's temporary HOME, not only that of the test.
    head_pid = next(
        pid for pid in pids if "gcs_server" in read_command_line(pid).partition("\0")[0]
    )
    home_variables = {
        line
        for pid in (pids[0], head_pid)
        for line in Path(f"/proc/{pid}/environ").read_text().split("\0")
        if line.startswith("HOME=")
    }
    assert len(home_variables) == 2
    assert all(
        Path(variable[5:], "ray_bootstrap_config.yaml").exists() for variable in home_variables
    )
    result = json.loads(driver.communicate(timeout=300)[0])
    assert result["steps"] == 400 and 0 < result["resumed_from"] < 400
    wait_until(lambda: not any(map(is_running, pids)), timeout_s=30)
    reference_settings = {"steps": 400, "embeddings": {"eps": 1e-5}, "workers": 2}
    train("log.csv", "reference", reference_settings)
    assert_same(tmp_path / "run", tmp_path / "reference", within=0)


EXISTING_CLUSTER_SCRIPT = """
import functools, os, signal, threading, time
from pathlib import Path
import jobs
from recloop import core

settings = core.LaunchSettings(workers=2, launcher="ray", ray={"address": "127.0.0.1:6399"})
try:
    core.launch(functools.partial(jobs.run_ddp_job, 10**7, "invalid_input"), settings)
except core.UserError as error:
    print(error, time.time() - float(Path("fault-time").read_text()) < 30)

def send_sigint():
    jobs.wait_until(lambda: max(jobs.read_logged_values(Path("run")), default=0) > 40)
    os.kill(os.getpid(), signal.SIGINT)

threading.Thread(target=send_sigint, daemon=True).start()
try:
    core.launch(functools.partial(jobs.run_ddp_job, 10**7), settings)
except core.StoppedBySignal as stop:
    print(stop.step == core.RunFolder("run").list_checkpoints()[-1].step)
"""


def test_ray_existing_cluster_user_error_or_signal_is_not_retried():
    pytest.importorskip("ray")
    script = """
        export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=only-for-this-test
        options="--head --block --port 6399 --num-cpus 2 --include-dashboard false"
        (cd / && exec ray start $options) >&2 &
        head=$!
        until ray health-check --address 127.0.0.1:6399 2>/dev/null; do
            kill -0 $head || exit 1
            sleep 0.5
        done
        python -c "$1"
        kill $head; wait $head
    """
    lines = (
        start_offline("sh", "-c", script, "sh", EXISTING_CLUSTER_SCRIPT)
        .communicate(timeout=400)[0]
        .splitlines()
    )
    assert lines == ["invalid row True", "True"]


TWO_HOSTS_SCRIPT = """
    set -e
    unshare --net sh -c 'touch ready; exec sleep 600' &
    other=$!
    trap 'kill $other' EXIT
    until [ -e ready ]; do sleep 0.1; done
    in_other_host="nsenter --target $other --net"
    ip link add name veth0 type veth peer name veth0 netns $other
    ip address add 10.9.0.1/24 dev veth0 && ip link set veth0 up
    $in_other_host sh -c 'ip address add 10.9.0.2/24 dev veth0 && ip link set veth0 up'
    $in_other_host ip link set lo up
    export GLOO_SOCKET_IFNAME=veth0 OMP_NUM_THREADS=1
    run="torchrun --nnodes 2 --master-addr 10.9.0.1 --master-port 29511"
    $in_other_host $run --node-rank 1 -m recloop.bench "$@" &
    second=$!
    $run --node-rank 0 -m recloop.bench "$@"
    wait $second
"""


def test_torchrun_two_hosts_match_single_worker(tmp_path):
    hosts = start_offline("sh", "-c", TWO_HOSTS_SCRIPT, "sh", *TRAIN_ARGS, "--steps", "50")
    assert json.loads(hosts.communicate(timeout=300)[0])["steps"] == 50
    assert hosts.returncode == 0
    assert len(list(tmp_path.glob("run/checkpoints/*/*.distcp"))) == 2
    train("log.csv", "reference")
    assert_same(tmp_path / "run", tmp_path / "reference")


def test_torchrun_killed_worker_stops_other_host_and_run_resumes(tmp_path):
    limit_options = ["--steps", "1000000", "--checkpoint-every", "5"]
    hosts = start_offline("sh", "-c", TWO_HOSTS_SCRIPT, "sh", *TRAIN_ARGS, *limit_options)
    wait_until(lambda: read_logged_values(tmp_path / "run") or hosts.poll() is not None)
    pids = list_descendants(hosts.pid)
    (rank_one_pid,) = (
        pid for pid in pids if "\0RANK=1\0" in Path(f"/proc/{pid}/environ").read_text()
    )
    os.kill(rank_one_pid, signal.SIGKILL)
    assert hosts.wait(timeout=30) != 0
    wait_until(lambda: not any(map(is_running, pids)), timeout_s=30)
    steps = max(read_logged_values(tmp_path / "run")) + 60
    assert train("log.csv", "run", {"steps": steps}).resumed_from > 0
    train("log.csv", "reference", {"steps": steps})
    assert_same(tmp_path / "run", tmp_path / "reference")
