import json
import math
import os
import random
import shutil
import signal

import pytest
import torch
from helpers import TINY, assert_near, assert_same_bits

import neurobench as nb
from neurobench.config.presets import PRESETS
from neurobench.neurons.stateful.layer import Selective
from neurobench.trainer import loop
from neurobench.trainer.held_out import held_out_scores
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


@pytest.mark.parametrize(
    ("overrides", "first_redone"),
    [
        ({}, 10),
        ({"train.lr_floor": 0, "train.warmup": 15, "train.carry_state": True, "model.dropout": 0.1}, 10),
        ({"train.schedule": "cosine"}, 0),
        ({"train.schedule": "cosine", "train.warmup": 9}, 8),
        ({"train.keep_checkpoints": "ends"}, 0),
        ({"train.decay_steps": 12}, 12),
    ],
)
def test_a_run_taken_further_ends_as_a_fresh_long_one_and_keeps_its_short_self(tiny, tmp_path, overrides, first_redone):
    short = train(tiny.override(overrides), tmp_path / "run")
    before = nb.Run(shutil.copytree(short.path, tmp_path / "before"))
    short.shared()
    longer = train(short.config.override({"train.steps": 21}), short.path)
    fresh = train(tiny.override(overrides | {"train.steps": 21}), tmp_path / "fresh")
    assert_same_bits(longer, fresh)
    assert longer.provenance["starts"][-1]["step"] == first_redone
    assert_same_bits(nb.Run(longer.path / "earlier/12-steps"), before)
    assert short.config == fresh.config and short.generate("Ada", 30, seed=0) == fresh.generate("Ada", 30, seed=0)


def test_the_final_scores_are_on_a_bounded_sample_and_can_be_stopped(tiny, finished, tmp_path, monkeypatch):
    cfg, scores = tiny.override({"train.score_tokens": 320}), loop.held_out_sums
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(loop, "held_out_sums", lambda *given: (os.kill(os.getpid(), signal.SIGTERM), scores(*given))[1])
        train(cfg, tmp_path)
    assert (nb.Run(tmp_path).status, nb.Run(tmp_path).step) == ("interrupted", 12)
    sampled, whole = train(cfg, tmp_path).scores, finished.scores
    assert sampled["tokens"] == 320 and sampled["scored_fraction"] == 320 / whole["tokens"]
    assert nb.evaluate(tmp_path, score_tokens=10**9) == whole


@pytest.mark.parametrize("carry_state", [False, True])
@pytest.mark.parametrize("tokens", [None, 520])
def test_the_same_weights_score_the_same_at_any_batch_size(finished, carry_state, tokens):
    configs = (
        finished.config.override({"train.batch_size": size, "train.carry_state": carry_state}) for size in (1, 64)
    )
    one, many = (held_out_scores(finished.model(), finished.corpus(), cfg, tokens) for cfg in configs)
    assert one == pytest.approx(many, rel=1e-5)


def test_the_accuracy_of_conversations_is_that_of_their_answers(tmp_path):
    rng = random.Random(0)
    questions = [{"role": "user", "content": f"{number:09b}"} for number in range(512)]
    lines = (json.dumps([question, {"role": "assistant", "content": rng.choice("yn")}]) for question in questions)
    (tmp_path / "coins.jsonl").write_text("\n".join(lines))
    settings = {"data.source": tmp_path / "coins.jsonl", "data.val_fraction": 0.5, "train.steps": 60, "train.lr": 0.02}
    run = train(nb.Config.load("quick", TINY | settings), tmp_path / "run")
    assert run.scores["loss"] < 0.5 and 0.38 < run.scores["accuracy"] < 0.62  # the end token is sure; the answer a coin


def test_progress_false_prints_nothing(tiny, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    train(tiny, tmp_path / "run")
    nb.train(tiny.override({"data.tokenizer": "byte"}), progress=False)
    nb.compare(tiny.override({"data.val_fraction": 0.2}), ["relu2"], 1, tmp_path / "study", workers=0, progress=False)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("step", [6, 8, 10])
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
    "schedule": "cosine",
    "cooldown": 0.5,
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
