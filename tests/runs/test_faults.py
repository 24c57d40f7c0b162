"""Real kills, a real limit on writing, and real rivals. Each victim is forked from a process that has torch loaded."""

import errno
import itertools
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest
import torch
from helpers import TINY, assert_same_bits, command, wait_for, words

import neurobench as nb

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["pytest", "psutil", "torch._dynamo", "neurobench.trainer.loop"])
BRIEF = {"train.steps": 4, "train.save_every": 2, "train.log_every": 1, "model.n_layers": 1, "model.dropout": 0.1}


@pytest.fixture(scope="module")
def cfg(tiny):
    return tiny.override(BRIEF)


@pytest.fixture(scope="module")
def unbroken(cfg, tmp_path_factory):
    return nb.train(cfg, tmp_path_factory.mktemp("unbroken"), progress=False)


def _train(settings, folder, threads, fault, errors):
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    torch.set_num_threads(threads)
    cfg = nb.Config.load("quick", settings)
    fault()
    try:
        nb.train(cfg, folder / "run", progress=False)
        errors.send(None)
    except (nb.NeurobenchError, OSError) as error:  # what the command line prints as one line
        errors.send(str(error))


def start(cfg, folder, fault):
    """Train in another process, with its own corpus cache. Call the result for its error: "killed", a text or None."""
    received, sent = FORKS.Pipe(duplex=False)
    process = FORKS.Process(target=_train, args=(dict(cfg.given), folder, torch.get_num_threads(), fault, sent))
    process.start()

    def ending():
        process.join(120)
        assert process.exitcode in (0, -signal.SIGKILL)
        return "killed" if process.exitcode else received.recv()

    return ending


def assert_recovers(cfg, folder, unbroken, monkeypatch):
    """Whatever checkpoints there are hold the right bits, and so does the rerun's end. Returns their steps."""
    steps = []
    if (folder / "run/config.json").exists():
        run = nb.Run(folder / "run")
        assert run.status in ("interrupted", "finished")
        for step in (steps := list(run.checkpoints)):
            torch.testing.assert_close(run.model(step).state_dict(), unbroken.model(step).state_dict(), rtol=0, atol=0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    assert_same_bits(nb.train(cfg, folder / "run", progress=False), unbroken)
    assert not list(folder.rglob("*.partial"))
    return steps


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_before_rename(number):
    """Every file of a run, and the cached corpus, becomes visible through a rename."""
    renames = itertools.count()
    sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == number and die())


def test_a_kill_before_each_file_appears(cfg, unbroken, tmp_path, monkeypatch):
    kept = set()
    for number in itertools.count():
        if start(cfg, folder := tmp_path / str(number), partial(die_before_rename, number))() is None:
            break
        kept.add(tuple(assert_recovers(cfg, folder, unbroken, monkeypatch)))
    assert kept == {(), (0,), (0, 2), (0, 2, 3), (0, 2, 3, 4)}


def die_soon_after_a_save_begins(seconds):
    timer = threading.Timer(seconds, die)
    saves = itertools.count()
    sys.addaudithook(
        lambda event, given: event == "open" and ".step-" in str(given[0]) and not next(saves) and timer.start()
    )


def test_kills_at_random_moments_of_one_run(cfg, tmp_path, monkeypatch):
    cfg, rng = cfg.override({"train.steps": 60, "train.save_every": 1, "train.carry_state": True}), random.Random(0)
    for _ in range(8):
        assert start(cfg, tmp_path, partial(die_soon_after_a_save_begins, rng.uniform(0, 0.03)))() == "killed"
    assert_recovers(cfg, tmp_path, nb.train(cfg, tmp_path / "unbroken", progress=False), monkeypatch)


def fill_the_disk_after_rename(number, room):
    renames, limit = itertools.count(), partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    sys.addaudithook(lambda event, _: event == "os.rename" and next(renames) == number and limit())
    if number < 0:
        limit()


@pytest.mark.parametrize(("number", "room"), [(-1, 0), (-1, 6000), (1, 50), (3, 300), (8, 4000), (10, 600), (14, 50)])
def test_a_write_that_fails_halfway_is_an_error_and_loses_nothing(cfg, unbroken, tmp_path, monkeypatch, number, room):
    assert os.strerror(errno.EFBIG) in start(cfg, tmp_path, partial(fill_the_disk_after_rename, number, room))()
    assert_recovers(cfg, tmp_path, unbroken, monkeypatch)


def test_of_two_different_jobs_on_one_folder_one_is_refused(cfg, tmp_path):
    rivals, gate = [cfg.override({"train.seed": seed}) for seed in (1, 2)], FORKS.Barrier(2)
    errors = [ending() for ending in [start(rival, tmp_path, gate.wait) for rival in rivals]]
    (refusal,) = filter(None, errors)
    assert "another job is writing" in refusal or "holds a different run: train.seed" in refusal
    assert_same_bits(nb.Run(tmp_path / "run"), nb.train(rivals[errors.index(None)], tmp_path / "alone", progress=False))


def test_the_same_job_twice_at_once_trains_once(cfg, unbroken, tmp_path):
    gate = FORKS.Barrier(2)
    errors = [ending() for ending in [start(cfg, tmp_path, gate.wait) for _ in range(2)]]
    assert None in errors and all("another job is writing" in error for error in errors if error)
    assert_same_bits(run := nb.Run(tmp_path / "run"), unbroken)
    assert len(run.provenance["starts"]) == 1


def test_a_killed_comparison_leaves_nothing_running(tiny, tmp_path):
    def alive(process):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    endless = {"train.steps": 10**6, "train.save_every": 20}
    settings = words(TINY | endless | {"data.source": tiny.data.source})
    job = command("run", "compare", *settings, "arms=gated", "seeds=1", "workers=1", "--out", tmp_path)
    with subprocess.Popen(job, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: list(tmp_path.glob("*/checkpoints/step-0000020")), process)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    deadline = time.monotonic() + 30
    while (left := [*filter(alive, children)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    for child in left:
        child.kill()
    assert not left
    (run,) = map(nb.Run, tmp_path.glob("gated-*"))
    assert run.status == "interrupted" and run.generate("Ada", 3)
