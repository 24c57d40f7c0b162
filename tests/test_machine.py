"""What depends on the machine: settings.ini, the device, the allocator, the loggers and the Makefile."""

import os
import platform
import re
import shutil
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path
from unittest.mock import Mock, call

import pytest
import torch
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench.config.machine import machine
from neurobench.experiments.workers.pool import default_workers
from neurobench.trainer import devices as heap
from neurobench.trainer.devices import pick_device, training_context


def test_the_committed_settings_ini_changes_nothing_and_shows_the_defaults(tmp_path, monkeypatch):
    (tmp_path / "nbs").mkdir()
    monkeypatch.chdir(tmp_path / "nbs")
    without = machine()
    text = Path(shutil.copy(ROOT / "settings.ini", tmp_path)).read_text()
    assert machine() == without and without.cache == Path(os.environ["XDG_CACHE_HOME"], "neurobench")

    monkeypatch.delenv("XDG_CACHE_HOME")
    default = machine()
    uncommented, count = re.subn(r"(?m)^# (\w+ = )", r"\1", text)
    (tmp_path / "settings.ini").write_text(uncommented)
    assert count == 3 and vars(machine()) == vars(default) | {"runs": tmp_path / "runs"}


@given(st.text("aé #;%=", min_size=1, max_size=6), st.sampled_from("'\""), st.sampled_from(["", " # 'b' \"c\"", ";b"]))
def test_a_quoted_path_is_what_the_quotes_hold(tmp_path, monkeypatch, name, quote, comment):
    monkeypatch.chdir(tmp_path)
    Path("settings.ini").write_text(f"[neurobench]\nruns = {quote}{name}{quote}{comment}", encoding="utf-8")
    assert machine().runs == tmp_path / name


def test_settings_ini_expands_variables_and_refuses_an_open_quote(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRATCH", "/fast")
    Path("settings.ini").write_text("[neurobench]\nruns = '~/my runs'\ncache = $SCRATCH/cache\ndevice = \"cpu\"")
    assert vars(machine()) == {"runs": Path.home() / "my runs", "cache": Path("/fast/cache"), "device": "cpu"}
    Path("settings.ini").write_text('[neurobench]\nruns = "my runs')
    with pytest.raises(nb.NeurobenchError, match="runs: .* has an open quote"):
        machine()


def test_apple_silicon_trains_on_the_cpu_unless_mps_is_asked_for(tiny, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", cache(lambda: True))  # torch unwraps it
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    assert (pick_device().type, pick_device("auto").type, pick_device("mps").type) == ("cpu", "cpu", "mps")
    assert default_workers([tiny.override({"train.device": None})], 1) == 2


def test_every_cell_that_needs_triton_says_so():
    from neurobench.site.pages import read_cells

    for path in ROOT.glob("nbs/**/*.ipynb"):
        cells = [cell for cell in read_cells(path) if cell.kind == "code" and cell.source.strip()]
        if any(re.search(r"(?m)^(import triton|from \S*triton)", cell.source) for cell in cells):
            assert all("triton" in cell.directives for cell in cells), path


@pytest.fixture
def libc(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "GLIBC_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(heap, "ctypes", Mock())
    return heap.ctypes.CDLL()


@pytest.mark.parametrize(
    ("device", "environment", "changed"),
    [
        ("cpu", {}, True),
        ("cpu", {"MALLOC_ARENA_MAX": "2", "GLIBC_TUNABLES": "glibc.pthread.rseq=0"}, True),
        ("mps", {}, False),
        ("cpu", {"MALLOC_TRIM_THRESHOLD_": "0"}, False),
        ("cpu", {"MALLOC_MMAP_THRESHOLD_": "65536"}, False),
        ("cpu", {"GLIBC_TUNABLES": "glibc.pthread.rseq=0:glibc.malloc.mmap_max=4"}, False),
    ],
)
def test_the_allocator_is_tuned_only_for_the_cpu_and_never_over_the_user(
    libc, tiny, monkeypatch, device, environment, changed
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with training_context(tiny, torch.device(device)):
        pass
    assert bool(libc.mock_calls) == changed


def test_the_allocator_is_put_back_by_the_last_block_to_end(libc):
    entered, leave = threading.Event(), threading.Event()

    def train():
        with heap.reusing_memory():
            entered.set()
            leave.wait(60)

    with heap.reusing_memory(), heap.reusing_memory():
        (thread := threading.Thread(target=train)).start()
        entered.wait(60)
    while_training = list(libc.mock_calls)
    leave.set()
    thread.join()
    assert while_training == [call.mallopt(-4, 0), call.mallopt(-1, -1)]
    assert libc.mock_calls[2] == call.mallopt(-4, 65536) and libc.mock_calls[-1] == call.malloc_trim(0)


def test_the_loggers_get_the_final_scores_and_leave_the_callers_run_alone(tiny, tmp_path):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cfg = tiny.override({"train.tensorboard": True, "train.wandb_project": "test"})
    with wandb.init(dir=tmp_path, settings=wandb.Settings(console="off")) as callers:
        run = nb.train(cfg, tmp_path / "run", progress=False)
        assert wandb.run is callers
        callers.log({"still_open": 1})
    theirs, ours = (next(path.glob("wandb/offline-run-*/*.wandb")).read_bytes() for path in (tmp_path, run.path))
    assert b"still_open" in theirs and b"grad_norm" not in theirs and b"final/bits_per_byte" in ours
    (event,) = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("final/loss")
    assert (event.step, event.value) == (12, pytest.approx(run.scores["loss"]))


def test_a_longer_run_is_another_run_in_wandb(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.init", init := Mock())
    cfg = tiny.override({"train.wandb_project": "test"})
    with monkeypatch.context() as interrupting, pytest.raises(KeyboardInterrupt):
        interrupting.setattr(init.return_value.log, "side_effect", KeyboardInterrupt)
        nb.train(cfg, tmp_path, progress=False)
    for steps in (12, 16):
        nb.train(cfg.override({"train.steps": steps}), tmp_path, progress=False)
    begun, resumed, longer = (each.kwargs["id"] for each in init.call_args_list)
    assert begun == resumed != longer


def test_an_error_of_wandb_at_the_start_is_one_line(tiny, tmp_path):
    with pytest.raises(nb.NeurobenchError, match=r"^wandb could not start \(.*project.*\); "):
        nb.train(tiny.override({"train.wandb_project": "no/slashes"}), tmp_path, progress=False)
    assert nb.train(tiny, tmp_path, progress=False).status == "finished"


def executable(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("broken", ["too old", "gone"])
def test_make_names_the_python_it_needs_and_replaces_a_broken_venv(tmp_path, broken):
    def make(python):
        command = ["make", "install", f"PYTHON={python}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for name in ("Makefile", "pyproject.toml", "constraints.txt", "Cargo.toml", "Cargo.lock"):
        shutil.copy(ROOT / name, tmp_path)
    old = executable(tmp_path / "old", '[ "$1" = --version ] && echo Python 3.9.2')
    # A real interpreter and venv, but with an installer that does nothing.
    venv = f'"{sys.executable}" "$@" --without-pip && printf "#!/bin/sh" > .venv/bin/uv && chmod +x .venv/bin/uv'
    new = executable(tmp_path / "new", f'if [ "$2" = venv ]; then {venv}; else exec "{sys.executable}" "$@"; fi')
    executable(tmp_path / ".venv/bin/uv", "exit 1")
    (tmp_path / ".venv/bin/python").symlink_to(old if broken == "too old" else tmp_path / "gone")
    (tmp_path / ".venv/installed").touch()

    refused = make(old)
    assert refused.returncode and re.search("needs Python 3.11 or later, and .* is Python 3.9.2", refused.stderr)
    assert make(new).returncode == 0
    (tmp_path / ".venv/kept").touch()
    (tmp_path / ".venv/installed").unlink()
    assert make(old).returncode == 0 and (tmp_path / ".venv/kept").exists()
