"""Fitness functions that workers can import, in a module that loads in no time."""

import math
import os
import signal
import time

SPACE = {"train.lr": (1e-5, 0.1, "log"), "train.weight_decay": (0, 1), "train.warmup": (0, 100)}


def valley(cfg):
    """Rosenbrock's function, least at lr 1e-3, weight decay 0.75 and 70 steps of warm-up; seeds only lift it."""
    x, y = math.log10(cfg.train.lr) + 4, 4 * cfg.train.weight_decay - 2
    time.sleep(float(os.environ.get("OBJECTIVE_SECONDS", 0)))
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2 + (cfg.train.warmup - 70) ** 2 / 100 + cfg.train.seed % 7


def treacherous(cfg):
    """Least at a weight decay of 0.3, and failing in one way after another above 0.5."""
    decay = cfg.train.weight_decay
    if decay > 0.9:
        os.kill(os.getpid(), signal.SIGKILL)
    if decay > 0.8:
        os._exit(3)
    if decay > 0.7:
        raise ZeroDivisionError("the candidate's own fault")
    if decay > 0.6:
        bytearray(2**60)
    return math.nan if decay > 0.5 else (decay - 0.3) ** 2


def surroundings(cfg):
    print("noise on standard output")
    return {"status": "finished", "pid": os.getpid(), "threads": os.environ["OMP_NUM_THREADS"]}
