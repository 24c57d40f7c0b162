import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parent.parent
TINY = {
    "model.d_model": 16,
    "model.context": 16,
    "data.tokenizer": "char",
    "train.steps": 12,
    "train.batch_size": 4,
    "train.warmup": 2,
    "train.log_every": 3,
    "train.eval_every": 6,
    "train.save_every": 4,
    "train.eval_tokens": 256,
    "train.device": "cpu",
}
ALL_OPTIONS = {
    "synapse": {"endo_delay": 3, "rab_staging": True, "doc2_rate": 0.2, "lateral_gain": 0.5}
    | {"learnable_kinetics": True, "stochastic_mode": "gumbel_sigmoid_ste", "stochastic_train_frac": 0.5}
    | {"bdnf_gamma": 0.5, "bistable_latch": True, "consolidate_every": 1, "eta_slow": 0.5, "base_bank": "selective"}
}
PLUGIN = """
import neurobench as nb


@nb.register_bank("leaky")
class Leaky(nb.Bank):
    class Settings(nb.Settings):
        keep: float = nb.setting(0.8, "Share kept", ge=0, lt=1, off=0)

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.up, self.down = self.linear(shape.d_model, shape.d_hidden), self.linear(shape.d_hidden, shape.d_model)

    def forward(self, x, state, span):
        drive = self.up(x).tanh()
        states, state = self.recur(drive.new_tensor(self.settings.keep), drive, state, span)
        return self.down(states), state
"""


ATTENTION_PLUGIN = """
import torch

import neurobench as nb


@nb.register_attention("linear")
class LinearAttention(nb.Attention):
    class Settings(nb.Settings):
        retain: float = nb.setting(0.9, "Share of the memory kept", ge=0, lt=1, off=0)

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.qkv, self.output = self.linear(shape.d_model, 3 * shape.d_model), self.linear(shape.d_model, shape.d_model)

    def forward(self, x, state, span):
        query, key, value = self.qkv(x).unflatten(-1, (3, self.shape.n_heads, -1)).unbind(2)
        writes = key[..., None] * value[..., None, :] / self.shape.head_dim
        memory, state = self.recur(x.new_tensor(self.settings.retain), writes, state, span)
        return self.output(torch.einsum("bthk,bthkv->bthv", query, memory).flatten(2)), state
"""


def reference_file(name):
    """A file of the reference material that may lie beside the checkout."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"the reference file {name} is not beside this checkout")
    return path


def words(overrides):
    return [f"{key}={value}" for key, value in overrides.items()]


def command(*arguments):
    return [sys.executable, "-m", "neurobench", *map(str, arguments)]


def cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, "the process ended first"
        assert time.monotonic() < deadline
        time.sleep(0.02)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def assert_near(actual, expected, tolerance, what=""):
    """Within `tolerance` of the expected tensor's own norm."""
    assert actual.shape == expected.shape, what
    error, size = (actual.cpu().double() - expected.cpu().double()).norm(), expected.double().norm().cpu()
    assert error <= tolerance * size, f"{what}: off by {error / size:.3g} of its norm"


def assert_same_bits(one, other):
    """Two runs agree in their last checkpoint and in every logged number but speed and memory."""
    for name in ("model.safetensors", "trainer.safetensors"):
        torch.testing.assert_close(*(load_file(run.checkpoint_file(name)) for run in (one, other)), rtol=0, atol=0)
    assert learned(one) == learned(other)
    assert one.scores == other.scores


def learned(run):
    timing = ("tokens_per_second", "tflops", "mfu", "peak_memory_mb")
    return [{key: value for key, value in row.items() if key not in timing} for row in run.rows()]
