"""Neuromodulation, cellular-automaton init, simplicial attention and reversible blocks."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_near, assert_same_bits
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench import checks
from neurobench.checks import SMALL, perturbed_model
from neurobench.config.mechanisms import PLAIN, mechanisms
from neurobench.evaluation.cost import peak_tensor_bytes
from neurobench.layers.linear import GroupedLinear
from neurobench.model.automaton import evolve
from neurobench.registry.names import attentions, banks
from neurobench.trainer.devices import autocast
from neurobench.trainer.learner import Learner
from neurobench.trainer.memory import saved_bytes
from neurobench.trainer.world import World

CPU = torch.device("cpu")
IDS = torch.randint(50, (4, 40), generator=torch.Generator().manual_seed(0))
BUS, REVERSIBLE, AUTOMATON = (
    {"synapse.neuromod_enabled": True},
    {"model.reversible": True},
    {"model.automaton_rule": 30},
)
TOGETHER = BUS | REVERSIBLE | AUTOMATON | {"model.attention": "simplicial"}


def small(overrides):
    return nb.Config.load("quick", SMALL | {"train.device": "cpu"} | overrides)


def aroused_model(cfg):
    """A perturbed model whose neuromodulators are away from rest too."""
    model = perturbed_model(cfg)
    if model.neuromodulators:
        model.neuromodulators.levels.copy_(torch.tensor([0.4, 0.3, 0.2]))
    return model


def learner_after(cfg, steps, micro_batches=1):
    learner = Learner(perturbed_model(cfg), cfg, World(CPU))
    for step in range(steps):
        ids = (IDS + step).remainder(50 if step % 2 else 3).view(micro_batches, -1, 40)
        learner.learn({"ids": ids, "targets": ids.flip(2), "tokens": torch.tensor(160.0)})
    return learner


@pytest.mark.parametrize("contract", checks.CONTRACTS, ids=lambda contract: contract.__name__)
@pytest.mark.parametrize(
    "overrides", [BUS, REVERSIBLE, AUTOMATON, TOGETHER | {"model.n_heads": 6, "model.n_kv_heads": 2}], ids=str
)
def test_contract(overrides, contract, monkeypatch):
    monkeypatch.setattr(checks, "perturbed_model", aroused_model)
    contract(small(overrides))


@pytest.mark.parametrize("name", [*BUS, *REVERSIBLE, *AUTOMATON, "simplicial"])
def test_each_is_a_row_that_changes_training(name):
    plain, row = small(PLAIN), mechanisms()[name]
    on, off = (learner_after(cfg, 3).model.eval()(IDS)[0] for cfg in (plain.override(row.added), plain))
    assert (on - off).abs().max() > 1e-3


def test_resume_is_exact_with_all_of_them(tiny, tmp_path):
    cfg = tiny.override(TOGETHER | {"model.dropout": 0.1, "train.carry_state": True, "train.decay_steps": 12})
    whole = nb.train(cfg, tmp_path / "whole", progress=False)
    nb.train(cfg.override({"train.steps": 6}), tmp_path / "parts", progress=False)
    assert_same_bits(whole, nb.train(cfg, tmp_path / "parts", progress=False))
    assert whole.model().neuromodulators.levels[0] > 0
    assert len(whole.metrics.filter(like="neuromod/").columns) == 8 and "two_hop/layer_1" in whole.metrics


def test_a_step_reads_nothing_on_the_host(monkeypatch):
    learner = learner_after(small(TOGETHER | {"train.carry_state": True, "train.optimizer": "adamw"}), 1)
    for reader in ("item", "tolist", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, reader, lambda _, reader=reader: pytest.fail(f"a step called {reader}"))
    with nb.kernels.use("reference"):
        learner.learn({"ids": IDS[None], "targets": IDS[None], "tokens": torch.tensor(160.0)})
    assert learner.step == 2


def test_levels_follow_the_equations_from_the_logged_loss_and_entropy(tiny, tmp_path):
    rows = nb.train(tiny.override(BUS | {"train.log_every": 1}), tmp_path, progress=False).rows()
    levels, loss, entropy = np.zeros(3), rows[0]["loss"], rows[0]["neuromod/entropy"]
    for row in rows:
        da, ach, ne = levels
        expected = {"dopamine": da, "acetylcholine": ach, "norepinephrine": ne, "consolidation_gain": 1 + da}
        expected |= {"stochastic_gain": 1 + 2 * ach, "input_gain": 1 + ach, "output_gain": 1 + ne / 2}
        assert {name: row[f"neuromod/{name}"] for name in expected} == pytest.approx(expected, abs=1e-5)
        better, unsure = loss - row["loss"], row["neuromod/entropy"] - entropy
        levels = 0.9 * levels + 0.1 * np.tanh([2 * better, max(0, unsure), abs(better)])
        loss, entropy = loss - 0.1 * better, entropy + 0.1 * unsure
    assert levels[0] > 0.05


def test_levels_do_not_depend_on_micro_batches():
    whole, halves = (learner_after(small(BUS), 4, count).model.neuromodulators.levels for count in (1, 2))
    assert whole.abs().min() > 1e-3
    assert_near(halves, whole, 1e-3)


@pytest.mark.parametrize("key", ["synapse.neuromod_smoothing", "synapse.neuromod_memory"])
def test_bus_settings_act_and_are_refused_when_it_is_off(key):
    usual, moved = (learner_after(small(BUS | change), 4).model.eval()(IDS)[0] for change in ({}, {key: 0.1}))
    assert (usual - moved).abs().max() > 1e-3
    with pytest.raises(nb.NeurobenchError, match="synapse.neuromod_enabled is off"):
        small({key: 0.1})


def test_the_block_scales_what_goes_in_and_what_comes_out():
    model, scaled = aroused_model(small(BUS | PLAIN)), perturbed_model(small(PLAIN))
    for name, weight in scaled.blocks.named_parameters():
        weight.data *= 1.3 if "_norm" in name else 1.1 if ".output." in name else 1
    assert_near(model(IDS)[0], scaled(IDS)[0], 1e-5)


@pytest.mark.parametrize(
    ("gain", "member", "key"),
    [
        ("consolidation", {"model.bank": "hebbian"}, "synapse.eta_slow"),
        ("stochastic", {"model.attention": "synaptic"}, "synapse.stochastic_train_frac"),
    ],
)
def test_a_member_takes_its_gain_as_it_would_a_larger_setting(gain, member, key):
    def logits(value, factor):
        model = nb.build_model(small(BUS | member | {key: value}))
        model.neuromodulators.gains = lambda: {gain: torch.tensor(factor)}
        torch.manual_seed(0)
        return model(IDS)[0]

    assert_near(logits(0.25, 2.0), logits(0.5, 1.0), 1e-5)
    assert (logits(0.25, 2.0) - logits(0.25, 1.0)).abs().max() > 1e-4


@pytest.mark.parametrize("threshold", [0, 1])
def test_surprise_clears_working_memory_and_nothing_else(threshold):
    overrides = {"model.bank": "hebbian", "train.carry_state": True, "synapse.neuromod_clear_above": threshold}
    state = learner_after(small(BUS | overrides), 2).state
    working = {name for name in state if name.endswith((".fast", ".eligibility"))}
    assert len(working) == 4
    assert {name for name, value in state.items() if not value.any()} == (working if threshold == 0 else set())


@given(st.lists(st.booleans(), min_size=1, max_size=40))
def test_the_rules_are_those_of_their_formulas(cells):
    first = np.array(cells)
    left, right = np.roll(first, 1), np.roll(first, -1)
    for rule, second in ((30, left ^ (first | right)), (116, np.where(first, ~right, left))):
        assert (evolve(first.astype(np.uint8), rule, 2) == [first, second]).all()


@pytest.mark.parametrize("rule", [30, "116"])
def test_an_automaton_changes_the_pattern_of_matrices_and_nothing_else(rule):
    usual, grown, again, other = (
        nb.build_model(small(overrides)).state_dict()
        for overrides in ({}, *({"model.automaton_rule": rule, "train.seed": seed} for seed in (42, 42, 1)))
    )
    for name, weight in grown.items():
        assert torch.equal(weight, again[name])
        if name.startswith("blocks.") and weight.ndim == 2:
            assert len(weight.unique()) == 2 and weight.mean().abs() < 1e-6
            assert_near(weight.std(), usual[name].std(), 1e-4)
            assert not torch.equal(weight.sign(), other[name].sign())
        else:
            assert torch.equal(weight, usual[name])


def test_an_automaton_grows_each_living_expert_and_leaves_empty_slots_empty():
    model = nb.build_model(small(AUTOMATON | {"model.bank": "moe"}))
    stack = next(module for module in model.modules() if isinstance(module, GroupedLinear))
    kinds = [len(matrix.unique()) for matrix in stack.weight.detach()]
    assert kinds == [2 if slot in stack.live else 1 for slot in range(len(kinds))] and 1 in kinds


def test_simplicial_attention_without_its_second_hop_is_softmax_even_with_dropout():
    logits = []
    for overrides in ({}, {"model.attention": "simplicial", "model.two_hop_init": 0}):
        model = nb.build_model(small(overrides | {"model.dropout": 0.2, "model.n_kv_heads": 1}))
        torch.manual_seed(0)
        logits.append(model(IDS)[0])
    assert_near(*logits, 1e-6)
    logits[1].square().sum().backward()
    assert model.blocks[0].attention.two_hop.grad.abs().min() > 0


def one_pass(overrides, precision="fp32", wrap=lambda inner: inner):
    """Everything that a training pass yields, from a carried state and across a reset."""
    model = aroused_model(small(REVERSIBLE | BUS | {"model.dropout": 0.1, "model.n_layers": 3} | overrides)).train()
    torch.manual_seed(0)
    with autocast(CPU, precision):
        hidden, state, losses, statistics = wrap(model.inner)(IDS, model(IDS[:, :9])[2], IDS == 7)
    auxiliary = sum(weight * loss for weight, loss in enumerate(losses.values(), 2))
    (hidden.sin().mean() + auxiliary).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"hidden": hidden, "next draw": torch.rand(3), **state, **losses, **statistics, **gradients}


def assert_rebuilt_as_stored(overrides, precision="fp32", **options):
    stored = one_pass(overrides | {"model.rebuild_activations": False}, precision)
    rebuilt = one_pass(overrides, precision, **options)
    assert rebuilt.keys() == stored.keys()
    for name, value in stored.items():
        assert_near(rebuilt[name], value, 1e-5, name)


@pytest.mark.parametrize("attention", list(attentions))
@pytest.mark.parametrize("bank", list(banks))
def test_reversible_blocks_give_the_gradients_of_stored_activations(bank, attention):
    assert_rebuilt_as_stored({"model.bank": bank, "model.attention": attention})


@pytest.mark.parametrize("bank", ["selective", "moe"])
def test_rebuilding_does_not_drift_in_bfloat16_over_16_layers(bank):
    assert_rebuilt_as_stored({"model.bank": bank, "model.n_layers": 16}, "bf16")


def test_rebuilding_takes_constant_losses_and_unused_or_frozen_weights():
    @nb.register_bank("awkward")
    class Awkward(nb.Bank):
        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.used, self.unused, self.frozen = (self.linear(24, 24) for _ in range(3))
            self.frozen.requires_grad_(False)

        def forward(self, x, state, span):
            hidden = self.frozen(self.used(x)) * torch.rand_like(x)
            losses = {"size": hidden.square().mean(), "constant": x.new_ones(()), "weights": self.used.weight.norm()}
            return nb.Output(hidden, {}, losses)

    assert_rebuilt_as_stored({"model.bank": "awkward"})


def test_rebuilding_works_under_the_compiler():
    assert_rebuilt_as_stored({"model.n_layers": 1}, wrap=torch.compile(backend="eager"))


def test_rebuilding_outlives_a_backend_block_and_can_be_repeated():
    models = [aroused_model(small(REVERSIBLE | {"model.dropout": 0.2, "model.rebuild_activations": on})) for on in "01"]
    for model in models:
        torch.manual_seed(0)
        with nb.kernels.use("reference"):
            loss = model.train()(IDS, IDS)[1]
        loss.backward(retain_graph=True)
        loss.backward()
    assert_near(*(model.embedding.weight.grad for model in models), 1e-5)


def test_a_tapped_reversible_model_shows_each_signal_once_with_its_gradient():
    model, seen = perturbed_model(small(REVERSIBLE)), []
    with nb.tap(model, seen.append, names=["state"]):
        gradients = torch.autograd.grad(model(IDS, IDS)[1], [signal.value for signal in seen])
    assert len(seen) == 2 and all(gradient.any() for gradient in gradients)


def test_activation_memory_is_flat_from_4_to_16_layers():
    def measure(overrides, layers):
        model = nb.build_model(small(overrides | {"model.n_layers": layers, "model.dropout": 0.1}))
        one, three = (
            peak_tensor_bytes(lambda ids=ids: model.inner(ids, keep_state=False).hidden.sum().backward(), CPU)
            for ids in (IDS.repeat(4, 1), IDS.repeat(12, 1))
        )
        return np.array([saved_bytes(model, 40, "fp32"), three - one])  # the difference leaves out the weights

    kept, peak = measure(REVERSIBLE, 16) / measure(REVERSIBLE, 4)
    assert kept == 1 and math.isclose(peak, 1, abs_tol=0.02)
    assert (measure({}, 16) / measure({}, 4) > 3).all()
