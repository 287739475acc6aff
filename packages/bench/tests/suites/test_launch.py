import functools
import gzip
import hashlib
import http.server
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

from bench_jobs import get_usage_error, write_idx_files
from recloop.bench import UsageError
from recloop.bench.datasets import fashion_mnist
from recloop.bench.suites.launch import jobs
from recloop.bench.suites.loop import build_mlp

OFFLINE = Path(__file__).parents[4] / "tools/offline"
BIN_DIRECTORY = Path(sys.executable).parent


@pytest.fixture
def images(tmp_path):
    return write_idx_files(tmp_path / "images")


def train_reference(directory, epochs):
    """Return the test loss and accuracy of a single-process loop, independent of the suite's."""
    (pixels, labels), (test_pixels, test_labels) = (
        (torch.tensor(images.pixels).flatten(1) / 255, torch.tensor(images.labels).long())
        for images in (fashion_mnist.read_split(directory, split) for split in ("train", "t10k"))
    )
    model = build_mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for epoch in range(epochs):
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
        for indices in order.split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels[indices]), labels[indices]).backward()
            optimizer.step()
    logits = model(test_pixels).detach()
    loss = nn.functional.cross_entropy(logits, test_labels)
    is_correct = logits.argmax(1) == test_labels
    return pytest.approx([float(loss), float(is_correct.float().mean())], abs=2e-6)


def test_run_job_matches_reference_for_each_loop(images):
    expected = train_reference(images, 2)
    splits = [fashion_mnist.read_split(images, split) for split in ("train", "t10k")]
    recloop_loop, tutorial_loop = jobs.train_with_recloop, jobs.train_with_tutorial_loop
    for train, fused in ((recloop_loop, True), (recloop_loop, False), (tutorial_loop, True)):
        values = jobs.run_job(train, jobs.LaunchWorkload(*splits, 2, 64, fused_layers=fused))
        assert [values["loss"], values["accuracy"]] == expected
        assert values["examples"] == 700  # the first half is the warm-up


def test_launch_suite_on_cluster_uses_same_nodes_and_matches_reference(images):
    pytest.importorskip("ray")
    if subprocess.run([OFFLINE, "true"]).returncode:
        pytest.skip("network namespaces are not available")
    script = """
        export PATH="$1:$PATH" RAY_AUTH_MODE=token RAY_AUTH_TOKEN=only-for-this-test
        options="--head --block --port 6399 --num-cpus 2 --include-dashboard false"
        (cd / && exec ray start $options) >&2 &
        head=$!
        until ray health-check --address 127.0.0.1:6399 2>/dev/null; do sleep 0.5; done
        recbench run launch --data "$2" --address 127.0.0.1:6399 --quick --skip tutorial \
            --torch-layers --max-ratio inf --json
        kill $head; wait $head
    """
    command = [OFFLINE, "sh", "-c", script, "sh", BIN_DIRECTORY, images]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=400).stdout)
    assert result["passed"] and [gate["kind"] for gate in result["gates"]] == ["loss", "check"]
    for name in ("ddp", "ray"):
        assert [result["loss"][name], result["accuracy"][name]] == train_reference(images, 1)
        (sample,) = result["cases"][0]["contenders"][name]["samples"]
        assert sample["values"]["test_rows"] == 101
        assert list(sample["peak_bytes"]) == ["worker 0", "worker 1"]


@pytest.fixture
def mirror(images):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=images)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fetch_dataset_stores_only_files_with_valid_checksum(images, mirror, tmp_path, monkeypatch):
    directory = tmp_path / "fetched"
    with pytest.raises(UsageError, match="checksum"):
        fashion_mnist.fetch_dataset(directory, mirror)
    with pytest.raises(UsageError, match="404"):
        fashion_mnist.fetch_dataset(directory, f"{mirror}/nope")
    assert not directory.exists()
    contents = {path.stem: gzip.decompress(path.read_bytes()) for path in images.iterdir()}
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    monkeypatch.setattr(fashion_mnist, "SHA256", checksums)
    assert fashion_mnist.fetch_dataset(directory, mirror) == fashion_mnist.fetch_dataset(
        directory, f"{mirror}/nope"
    )
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == contents
    assert fashion_mnist.read_split(directory, "t10k").pixels.shape == (101, 28, 28)


def test_launch_suite_invalid_input_exits_2(images):
    launch = "run", "launch", "--data", images
    assert "must be divisible by --workers 3" in get_usage_error(*launch, "--workers", 3)
    assert "two steps" in get_usage_error(*launch, "--batch-size", 1000)
    assert "--skip" in get_usage_error(*launch, "--skip", "ddp")
    pixels, labels = (images / f"train-{name}-ubyte.gz" for name in ("images-idx3", "labels-idx1"))
    original_contents = pixels.read_bytes()
    for contents, expected_message in [
        (original_contents[:-100], "truncated"),
        (gzip.decompress(original_contents)[:-1], "truncated"),
        (labels.read_bytes(), "not an idx file of 28x28 images"),
        ((images / "t10k-images-idx3-ubyte.gz").read_bytes(), "101 train images and 700 labels"),
    ]:
        pixels.write_bytes(contents)
        assert expected_message in get_usage_error(*launch)
    pixels.unlink()
    assert "has no train-images" in get_usage_error(*launch)
