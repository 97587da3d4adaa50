"""What `--device` does to the text embedder, and to the workers of torchrun."""

import shlex
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from refimpl import Embedder
from refimpl.cli import main
from refimpl.dispatch.devices import embedder_device, launched_workers

torch = pytest.importorskip("torch")

TRAIN = (
    "train text.csv --text body --label topic --classes from_labels --epsilon 8 --method adam "
    "--steps 1 -o m"
)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command beside text.csv, and returns its standard error."""
    monkeypatch.chdir(tmp_path)
    Path("text.csv").write_text("body,topic\nmy dog,pets\nmy loan,money\n")

    def run(command, status=0):
        assert main(shlex.split(command)) == status
        return capsys.readouterr().err

    return run


@pytest.fixture
def devices(monkeypatch):
    """The device of each embedder that runs, in place of a model that would be downloaded."""
    seen = []

    def embed(embedder, texts):
        seen.append(embedder.device)
        return np.eye(len(texts), 4)

    monkeypatch.setattr(Embedder, "record_", "stand-in")
    monkeypatch.setattr(Embedder, "__call__", embed)
    monkeypatch.setattr(Embedder, "get_feature_names_out", lambda _: [*"abcd"])
    return seen


@pytest.fixture
def gpus(monkeypatch):
    """Sets how many GPUs torch seems to have."""

    def pretend(count):
        def empty(*shape, device=None, **settings):
            platform, _, index = str(device).partition(":")
            if platform != "cuda":
                return real_empty(*shape, device=device, **settings)
            if int(index or 0) >= count:
                raise RuntimeError("invalid device ordinal")
            return mock.Mock(device=torch.device(device))

        real_empty = torch.empty
        monkeypatch.setattr(torch, "empty", empty)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

    return pretend


@pytest.fixture
def second_worker(monkeypatch):
    """The second of torchrun's two workers. Joining is recorded, and opens no socket."""
    given = {"TORCHELASTIC_RUN_ID": "0", "WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    calls = mock.Mock()
    monkeypatch.setattr("refimpl_torch.process_group.process_group", calls.process_group)
    monkeypatch.setattr(torch.distributed, "init_process_group", calls.join)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", calls.leave)
    monkeypatch.setattr(torch.cuda, "set_device", calls.set_device)
    return calls


@pytest.mark.parametrize(
    ("flags", "device"),
    [("", None), ("--device cpu", "cpu"), ("--backend torch --device cpu:0", "cpu:0")],
)
def test_every_command_embeds_on_the_device(run, devices, flags, device):
    for command in (TRAIN, "predict m text.csv", "evaluate m text.csv"):
        run(f"{command} {flags}")
    assert devices == [device] * 3


def for_jax(device):
    return embedder_device("jax", device)


@pytest.mark.filterwarnings("error")
def test_jaxs_devices_get_torchs_names(gpus):
    gpus(2)
    names = {"cpu:3": "cpu", "gpu": "cuda", "cuda:1": "cuda:1", "rocm:1": "cuda:1"}
    assert {device: for_jax(device) for device in names} == names


@pytest.mark.parametrize("device", ["tpu", "gpu:1"])
def test_text_is_embedded_on_the_cpu_if_torch_lacks_jaxs_device(gpus, device):
    gpus(1)
    with pytest.warns(UserWarning, match=f"torch cannot use '{device}'"):
        assert for_jax(device) == "cpu"


@pytest.mark.parametrize(
    ("count", "cause"),
    [(0, "the device 'cuda' is not available here"), (1, "start torchrun with --nproc-per-node 1")],
)
def test_a_worker_without_a_gpu_stops_before_it_joins(run, gpus, second_worker, count, cause):
    gpus(count)
    (line,) = run(f"{TRAIN} --backend torch --device cuda", status=1).splitlines()
    assert cause in line
    assert not second_worker.mock_calls


def test_each_worker_takes_its_own_gpu(gpus, second_worker):
    gpus(2)
    with launched_workers("torch", "cuda"):
        assert second_worker.mock_calls[:2] == [mock.call.set_device(1), mock.call.join("nccl")]


def test_a_missing_numbered_gpu_is_named(run, gpus, second_worker):
    gpus(1)
    (line,) = run(f"{TRAIN} --backend torch --device cuda:1", status=1).splitlines()
    assert "the device 'cuda:1' is not available here" in line
    # Workers that name a GPU share it, which NCCL does not allow.
    second_worker.join.assert_called_once_with("gloo")
    second_worker.leave.assert_called_once()
