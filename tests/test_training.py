import math
import os
import signal

import pytest
import torch
from helpers import assert_near, assert_same_bits, learned

import neurobench as nb
from neurobench.config.presets import PRESETS
from neurobench.neurons.stateful import Selective
from neurobench.trainer.learner import Learner

RESUMED = [
    {"model.dropout": 0.2, "train.carry_state": True, "train.optimizer": "adamw"},
    {"model.dropout": 0.2, "train.grad_accum": 2, "model.gradient_checkpointing": True},
    {"train.precision": "bf16", "train.carry_state": True, "train.reset_documents": True},
    {"train.precision": "fp16"},
]


def train(cfg, path):
    return nb.train(cfg, path, progress=False)


def after_step(monkeypatch, step, action):
    learn = Learner.learn

    def then_act(self, inputs):
        learn(self, inputs)
        if self.step == step:
            action(self)

    monkeypatch.setattr(Learner, "learn", then_act)


@pytest.mark.parametrize("stop_at", [1, 7, 12])
@pytest.mark.parametrize("overrides", RESUMED, ids=str)
def test_ctrl_c_saves_and_the_resumed_run_has_the_same_bits(tiny, tmp_path, monkeypatch, overrides, stop_at):
    cfg = tiny.override(overrides)
    unbroken = train(cfg, tmp_path / "unbroken")
    after_step(monkeypatch, stop_at, lambda _: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(cfg, tmp_path / "broken")
    stopped = nb.Run(tmp_path / "broken")
    assert (stopped.status, stopped.step) == ("interrupted", stop_at)
    assert_same_bits(train(cfg, stopped.path), unbroken)


def test_a_crash_between_checkpoints_repeats_no_row(tiny, finished, tmp_path, monkeypatch):
    after_step(monkeypatch, 7, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tiny, tmp_path)
    monkeypatch.undo()
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    assert (nb.Run(tmp_path).status, nb.Run(tmp_path).step) == ("interrupted", 4)
    assert_same_bits(train(tiny, tmp_path), finished)


def test_more_steps_go_on_under_the_old_schedule(tiny, finished, tmp_path):
    train(tiny, tmp_path / "a")
    longer = train(tiny.override({"train.steps": 18}), tmp_path / "a")
    assert learned(longer)[:4] == learned(finished) and longer.rows()[-1]["lr"] == pytest.approx(tiny.train.lr / 10)
    assert_same_bits(longer, train(tiny.override({"train.steps": 18, "train.decay_steps": 12}), tmp_path / "b"))


@pytest.mark.parametrize("step", [6, 8, 12])
def test_divergence_keeps_the_last_good_checkpoint(tiny, tmp_path, monkeypatch, caplog, step):
    after_step(monkeypatch, step, lambda learner: learner.model.final_norm.weight.data.fill_(math.nan))
    run = train(tiny, tmp_path)
    assert (run.status, run.step, run.scores) == ("diverged", (step - 1) // 4 * 4, {})
    assert all(parameter.isfinite().all() for parameter in run.model().parameters()) and "diverged" in caplog.text


def test_accumulation_matches_one_larger_batch(tiny, tmp_path):
    cfg = tiny.override({"train.optimizer": "adamw"})
    whole, halves = (
        train(cfg, tmp_path / "a"),
        train(cfg.override({"train.batch_size": 2, "train.grad_accum": 2}), tmp_path / "b"),
    )
    assert whole.metrics.loss.tolist() == pytest.approx(halves.metrics.loss.tolist(), rel=1e-5)


KNOBS = {
    "lr": 1e-3,
    "warmup": 8,
    "decay_steps": 5,
    "lr_floor": 1,
    "weight_decay": 2,
    "beta1": 0.5,
    "beta2": 0.5,
    "max_grad_norm": 0,
}
KNOBS |= {"optimizer": "adamw", "precision": "bf16", "seed": 1, "carry_state": True, "grad_accum": 2}


@pytest.mark.parametrize("knob", KNOBS)
def test_training_settings_act(tiny, finished, tmp_path, knob):
    weights = train(tiny.override({f"train.{knob}": KNOBS[knob]}), tmp_path).model().embedding.weight
    assert (weights - finished.model().embedding.weight).abs().max() > 1e-4


def test_float16_skips_an_overflowing_step_in_every_optimizer(tiny):
    from neurobench.trainer.world import World

    cfg = tiny.override({"train.precision": "fp16"})
    learner, ids = Learner(nb.build_model(cfg), cfg, World(torch.device("cpu"))), torch.arange(16).view(1, 1, 16)
    learner.model.final_norm.weight.register_hook(lambda grad: grad * math.inf)
    learner.learn({"ids": ids, "targets": ids, "tokens": torch.tensor(1e3)})
    torch.testing.assert_close(learner.model.state_dict(), nb.build_model(cfg).state_dict(), rtol=0, atol=0)
    assert learner.scaler.get_scale() == 2**15


def test_members_get_their_losses_trained_and_their_statistics_back(tiny, tmp_path):
    @nb.register_bank("adaptive")
    class Adaptive(Selective):
        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.pulled = torch.nn.Parameter(torch.zeros(()))
            self.register_buffer("tokens_seen", torch.zeros(()))

        def forward(self, x, state, span):
            return nb.Output(
                *super().forward(x, state, span),
                {"pull": (self.pulled - 9) ** 2},
                {"tokens": x.new_ones(x.shape[:2]).sum()},
            )

        def between_steps(self, step):
            self.tokens_seen += step.statistics["tokens"]
            type(self).last = (step.step, tuple(step.state["state"].shape), len(step.optimizers))

    overrides = {
        "model.bank": "adaptive",
        "train.grad_accum": 2,
        "train.carry_state": True,
        "model.gradient_checkpointing": True,
    }
    run = train(tiny.override(overrides), tmp_path)
    bank = run.model().blocks[1].bank
    assert bank.tokens_seen == 12 * 2 * 4 * 16 and bank.pulled > 0.01 and Adaptive.last == (12, (4, 64), 2)
    assert run.metrics.loss.max() < 6, "the logged loss is the cross-entropy alone"


def test_scores_equal_a_plain_computation(tiny, finished):
    corpus, model = finished.corpus(), finished.model()
    tokens = torch.tensor(corpus.tokens[corpus.layout.split - 1 :].tolist())
    logits = torch.cat([model(window[None])[0][0] for window in tokens[:-1].split(16)])
    nats = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="sum").item()
    text_bytes = len(corpus.tokenizer.decode(tokens[1:].tolist()).encode())
    confidence, choice = logits.softmax(1).max(1)
    bins = (confidence * 15).long()
    ece = sum((confidence - (choice == tokens[1:]).float())[bins == index].sum().abs() for index in range(15)) / len(
        bins
    )
    expected = {
        "loss": nats / len(bins),
        "bits_per_byte": nats / math.log(2) / text_bytes,
        "ece": ece.item(),
        "tokens": len(bins),
    }
    assert {name: nb.evaluate(finished)[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_gradient_norms_are_logged_by_layer(finished):
    layers = finished.metrics[["grad_norm/embedding", "grad_norm/layer_0", "grad_norm/layer_1"]]
    assert_near(torch.tensor((layers**2).sum(axis=1).to_numpy() ** 0.5), torch.tensor(finished.metrics.grad_norm), 1e-6)


def test_training_leaves_the_callers_random_numbers_alone(tiny, tmp_path):
    before = torch.get_rng_state()
    train(tiny.override({"model.dropout": 0.1}), tmp_path)
    assert torch.equal(torch.get_rng_state(), before)


def test_tensorboard_and_wandb_get_the_metrics(tiny, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(tiny.override({"train.tensorboard": True, "train.wandb_project": "test"}), tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(run.metrics.loss.tolist())
    assert b"grad_norm/layer_1" in next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()


@pytest.mark.parametrize("preset", PRESETS)
def test_no_preset_diverges_at_its_peak_rate(text_file, tmp_path, preset):
    brief = {"steps": 6, "warmup": 0, "lr_floor": 1, "batch_size": 2, "grad_accum": 1, "log_every": 1}
    depth = {"model.n_layers": 2} if preset == "large" else {}
    run = train(
        nb.Config.load(preset, {"data.source": text_file, "model.context": 32, "train": brief, **depth}), tmp_path
    )
    assert run.status == "finished" and run.scores["loss"] < run.metrics.loss[0]


def test_quick_learns_to_recall(tmp_path):
    scores = train(nb.Config.load("quick"), tmp_path).scores
    assert scores["recall_loss"] < scores["recall_chance"] / 2
