"""On a real GPU; `make gpu-check` runs this file and each `test_<name>_kernel.py`.

Nothing here may need Jupyter, pandas or Rust.
"""

import os
import signal
from functools import partial

import pytest
import torch
from helpers import assert_near, assert_same_bits

import neurobench as nb
from neurobench import checks
from neurobench.kernels import attend
from neurobench.kernels import attention as flex
from neurobench.model.sampling import Decoder
from neurobench.registry.names import attentions, banks
from neurobench.trainer.learner import Learner
from neurobench.trainer.world import World

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def cfg(tiny):
    return tiny.override({"train.device": "cuda", "model.d_model": 64, "model.context": 32})


@pytest.mark.parametrize("contract", [checks.streams, checks.resets, checks.checkpoints, checks.backends_agree])
@pytest.mark.parametrize(
    ("slot", "name"), [*(("bank", name) for name in banks), *(("attention", name) for name in attentions)]
)
def test_contracts_of_every_layer(slot, name, contract):
    contract(nb.Config.load("quick", checks.SMALL | {f"model.{slot}": name, "train.device": "cuda"}))


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize(
    "options", [{"train.precision": "fp16", "train.optimizer": "adamw"}, {"train.carry_state": True}]
)
def test_a_step_never_waits_for_the_gpu(cfg, options, graph):
    cfg = cfg.override(options | {"train.cuda_graph": graph, "model.dropout": 0.1})
    learner, ids = Learner(nb.build_model(cfg), cfg, World(torch.device("cuda"))), torch.randint(50, (1, 4, 32)).cuda()
    inputs = {"ids": ids, "targets": ids, "tokens": torch.tensor(128.0).cuda()}
    for step in range(9):
        torch.cuda.set_sync_debug_mode("error" if step > 5 else "default")
        try:
            learner.learn(inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert learner.take_metrics()["loss"] < 7


def test_a_graph_a_resume_and_neither_give_the_same_bits(cfg, tmp_path, monkeypatch):
    cfg = cfg.override(
        {"train.deterministic": True, "model.dropout": 0.1, "train.carry_state": True, "train.steps": 20}
    )
    eager, learn = nb.train(cfg.override({"train.cuda_graph": False}), tmp_path / "eager"), Learner.learn
    monkeypatch.setattr(
        Learner, "learn", lambda self, x: (learn(self, x), self.step == 9 and os.kill(os.getpid(), signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        nb.train(cfg, tmp_path / "graphed")
    assert_same_bits(nb.train(cfg, tmp_path / "graphed"), eager)
    assert eager.provenance["starts"][0]["backend"] == "triton" and eager.rows()[-1]["peak_memory_mb"] > 0


def test_compiled_training_follows_eager_training(cfg, tmp_path):
    cfg = cfg.override({"model.n_layers": 1, "train.precision": "fp32", "train.optimizer": "adamw"})
    eager, compiled = (nb.train(cfg.override({"train.compile": on}), tmp_path / str(on)) for on in (False, True))
    assert compiled.scores["loss"] == pytest.approx(eager.scores["loss"], rel=1e-3)


def test_flex_runs_and_agrees():
    query, key = torch.ones(2, 4, 256, 32).cuda().bfloat16(), torch.ones(2, 2, 319, 32).cuda().bfloat16()
    inputs, reach = (
        [torch.randn_like(like).requires_grad_() for like in (query, key, key)],
        torch.full((1, 256), 63).cuda(),
    )
    sides = partial(flex.flex, reach=reach), partial(attend, reach=reach, window=64)
    assert_near(*(flex._trial(side, inputs)[1] for side in sides), 0.02)


def test_graphed_decoding_gives_the_logits_of_the_whole_text():
    model, ids = (
        checks.perturbed_model(nb.Config.load("quick", checks.SMALL | {"train.device": "cuda"})),
        list(range(30)),
    )
    decoder = Decoder(model)
    logits = torch.stack([decoder.feed([token]) for token in ids])
    assert_near(logits, model(torch.tensor([ids]).cuda())[0][0], 1e-4)
    assert decoder.step.calls > 20


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_match_one(cfg, tmp_path):
    cfg = cfg.override({"train.precision": "fp32", "train.optimizer": "adamw"})
    one, two = (nb.train(cfg, tmp_path / str(count), processes=count) for count in (1, 2))
    assert two.scores == pytest.approx(one.scores, rel=1e-3)
