"""What release, fast weights and the latch must do, on the kernels that training uses."""

import json
import math

import pytest
import torch
from helpers import ALL_OPTIONS, assert_near, assert_same_bits, cli
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench import checks
from neurobench.config.mechanisms import PLAIN
from neurobench.config.presets import BIO
from neurobench.synapses.hebbian.latch import Latch, consolidation_gain
from neurobench.synapses.release.equations import ESTIMATORS, at_rest
from neurobench.synapses.release.kernel import ReleaseOptions, synaptic_attend
from neurobench.synapses.release.layer import KineticConstants
from neurobench.synapses.release.settings import ReleaseSettings


def small(overrides):
    return nb.Config.load("quick", checks.SMALL | BIO).override(overrides)


def respond(logits, options=None, rows=1, **settings):
    """The last state and the signals when every query gives the keys these logits."""
    time, s = len(logits), ReleaseSettings(**settings)
    query, key = torch.ones(rows, 1, time, 1), logits.view(1, 1, time, 1).expand(rows, -1, -1, -1)
    state, reach = at_rest(s.endo_delay, key).T.expand(rows, 1, time, -1), torch.arange(time)[None]
    return synaptic_attend(query, key, key, KineticConstants(s, 1, time)(), state, reach, time, options, time)[1:]


@pytest.mark.parametrize("tau", [5, 40])
@pytest.mark.parametrize("logit", [-2.0, 0.0, 3.0])
def test_the_pool_settles_where_tsodyks_and_markram_say(logit, tau):
    _, signals = respond(torch.full((400,), logit), tau_rrp=tau, alpha_ca=0, unprime=0, doc2_gain=0)
    p, rho = 1 / (1 + math.exp(-(2 - 1.2))) / (1 + math.exp(-logit)), math.exp(-1 / tau)
    assert signals["rrp"][0, -1, 0, -1].item() == pytest.approx((1 - rho) / (1 - (1 - p) * rho), rel=1e-4)


@given(
    st.integers(0, 32),
    st.booleans(),
    st.floats(0, 1),
    st.sampled_from([None, *ESTIMATORS]),
    st.booleans(),
    st.floats(0.1, 1e3),
)
def test_vesicles_are_conserved(delay, staging, doc2, estimator, lateral, tau):
    torch.manual_seed(delay)
    noisy = estimator and torch.rand(1, 90) < 0.5
    options = ReleaseOptions(noisy, estimator or ESTIMATORS[0], lateral_gain=torch.tensor(0.5) if lateral else None)
    state, signals = respond(
        3 * torch.randn(90), options, endo_delay=delay, rab_staging=staging, doc2_rate=doc2, tau_rrp=tau
    )
    vesicles = torch.cat([state[..., 2:3], state[..., 5:]], 3)
    torch.testing.assert_close(vesicles.sum(3), torch.ones(1, 1, 90))
    assert vesicles.min() >= 0 and signals["release"].max() > 0.5


def test_a_delay_holds_the_refill_back_by_just_that_long():
    pool = respond(torch.full((12,), 20.0), endo_delay=5, complexin=0, doc2_gain=10, tau_rrp=0.1)[1]["rrp"][
        0, :, 0
    ].diagonal()
    assert pool[1:6].max() < 1e-3 and pool[6] > 0.99


def test_attention_to_a_driven_key_falls_and_further_with_a_slower_refill():
    logits = torch.full((40,), -2.0).index_fill(0, torch.tensor(0), 3.0)
    rested, quick, slow = (respond(logits, tau_rrp=tau)[1]["attention"][0, :, 0].diagonal() for tau in (0.1, 10, 100))
    assert rested[30] > 0.9 and slow[30] < 0.7 * slow[1]
    assert (slow[2:] < quick[2:]).all() and (quick[2:] < rested[2:]).all()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_only_the_two_discrete_estimators_release_without_bias(estimator):
    torch.manual_seed(0)
    logits, rows = torch.tensor([-4.0, -1.0, 2.0]), 40_000
    mean = respond(logits)[1]["release"][0, :, 0, 0]  # each key's first release, from a full pool
    drawn = respond(logits, ReleaseOptions(torch.ones(rows, 3, dtype=torch.bool), estimator), rows)[1]["release"][
        :, :, 0, 0
    ]
    errors = (drawn.mean(0) - mean).abs() / (drawn.std(0) / rows**0.5)
    assert (errors.max() < 3.5) == (estimator != "normal_reparam")
    if estimator != "normal_reparam":
        torch.testing.assert_close(drawn.var(0), mean * (1 - mean) / 8, rtol=0.06, atol=0)


@pytest.mark.parametrize("tails", ["gaussian", "heavy"])
def test_under_noise_the_latch_holds_after_a_pulse_and_depression_clears_it(tails):
    torch.manual_seed(0)
    noise = (
        torch.randn(1, 1300, 512) if tails == "gaussian" else torch.distributions.StudentT(3.0).sample((1, 1300, 512))
    )
    noise[0, 100:115, :32], noise[0, 1115:1155, :32] = 8, 0
    on = consolidation_gain(Latch(bistable=True), noise, torch.ones(1, 1300))[0][0] > 0.5
    assert not on[:100].any() and on[:, 32:].float().mean() < 0.001
    assert on[115:1115, :32].all() and not on[1155:, :32].any()


@pytest.mark.parametrize(
    "off", [{"synapse.lambda_loge": 0, "synapse.barrier": 0}, {"synapse.release_ramp": 9, "synapse.lateral_gain": 1}]
)
def test_with_the_mechanisms_off_the_logits_are_the_plain_models(off):
    plain, ids = checks.perturbed_model(small(PLAIN)), torch.arange(50).repeat(2, 2)
    for overrides, same in ((off | {"synapse.hebbian_ramp": 9}, True), ({}, False)):
        bio = checks.perturbed_model(small(overrides))
        assert not bio.load_state_dict(plain.state_dict(), strict=False).unexpected_keys
        assert torch.allclose(bio(ids)[0], plain(ids)[0], atol=1e-5) == same


@pytest.mark.parametrize("contract", checks.CONTRACTS, ids=lambda contract: contract.__name__)
def test_the_contracts_hold_with_every_option_on(contract):
    contract(small(ALL_OPTIONS | {"model.n_kv_heads": 1, "model.n_layers": 1}))


def test_every_row_of_the_mechanism_table_acts_when_added_and_is_refused_without_its_prerequisites():
    plain = nb.Config.load("quick", PLAIN)
    for name, row in nb.mechanisms().items():
        assert row.acts_in(plain.override(row.added)) and not row.acts_in(plain), name
        if row.needs:
            with pytest.raises(nb.NeurobenchError, match="cannot act here"):
                plain.override({row.switch: row.on})


def test_what_backward_keeps_grows_linearly():
    def kept(context):
        model, sizes = nb.build_model(small(ALL_OPTIONS | {"model.context": context, "model.window": context})), {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            hidden = model.inner(torch.zeros(1, context, dtype=torch.int64), keep_state=False).hidden
        assert hidden.requires_grad
        return sum(sizes.values())

    assert kept(2048) <= 8 * kept(256)


@pytest.mark.parametrize(
    "name", ["calcium", "rrp", "release", "energy", "attention", "camkii", "pp1", "bdnf", "write_gate"]
)
def test_an_edit_to_a_signal_shows_in_it_and_changes_only_what_follows(name):
    model, ids, seen = checks.perturbed_model(small(ALL_OPTIONS)), torch.arange(30)[None], []

    def at_token_9(signal):
        return nb.Edit((torch.arange(30) == 9).view(30, *[1] * (signal.value.ndim - 2)), 0.875)

    with nb.tap(model, lambda signal: seen.append(signal.value), at_token_9, names=[name], layers=[0]):
        edited = model(ids)[0]
    usual = model(ids)[0]
    assert (seen[0][0, 9, ..., 0] == 0.875).all()
    assert_near(edited[:, :9], usual[:, :9], 1e-5)
    assert (edited[:, 10:] - usual[:, 10:]).abs().max() > 1e-4


def test_a_trace_has_the_same_logits_and_weights_that_sum_to_one():
    model, ids = checks.perturbed_model(small({})), torch.arange(40)
    traced = nb.trace(model, ids)
    assert_near(traced.logits, model(ids[None])[0][0], 1e-6)
    for name in ("attention", "attention_rested"):
        torch.testing.assert_close(traced[1, name].sum(2), torch.ones(40, 2))
    torch.testing.assert_close(
        traced[0, "fast_weight_norm"][-1], model(ids[None])[2]["blocks.0.bank.fast"][0].norm(dim=0)
    )
    untiring = checks.perturbed_model(small({f"synapse.tau_{name}": 0.1 for name in ("rrp", "prime", "energy")}))
    assert_near(traced[0, "attention_rested"], nb.trace(untiring, ids)[0, "attention"], 1e-4)


def test_consolidation_moves_the_weights_towards_what_the_slow_store_added():
    model, ids = (
        checks.perturbed_model(small({"synapse.consolidate_cap": 1, "synapse.consolidate_every": 5})),
        torch.arange(50).repeat(1, 4),
    )
    before, traced = model.blocks[0].bank.output.weight.clone(), nb.trace(model, ids)
    nb.consolidate(model, ids)
    added, fitted = traced[0, "slow_read"], traced[0, "hidden"] @ (model.blocks[0].bank.output.weight - before).T
    assert (added - fitted).norm() < 0.7 * added.norm()
    with pytest.raises(nb.NeurobenchError, match="no slow store"):
        nb.consolidate(nb.build_model(small(PLAIN)), ids)


def test_a_run_with_every_option_logs_its_telemetry_and_resumes_exactly(tiny, tmp_path):
    cfg = tiny.override(
        BIO | ALL_OPTIONS | {"model.dropout": 0.1, "train.carry_state": True, "synapse.release_ramp": 10}
    )
    whole = nb.train(cfg, tmp_path / "whole", progress=False)
    nb.train(
        cfg.override({"train.steps": 6, "train.schedule": "wsd", "train.decay_steps": 12}),
        tmp_path / "halves",
        progress=False,
    )
    assert_same_bits(nb.train(cfg, tmp_path / "halves", progress=False), whole)
    for name in (
        "calcium",
        "rrp",
        "release",
        "energy",
        "attention_entropy",
        "fast_weight_norm",
        "camkii",
        "pp1",
        "bdnf",
    ):
        assert 0 < whole.metrics[f"{name}/layer_1"].iloc[-1] < math.inf, name


def test_without_attention_fast_weights_recall_and_relu2_does_not(tmp_path):
    cfg = nb.Config.load("quick", {"data.source": "recall", "model.attention": "none", "train.steps": 400})
    runs = {
        bank: nb.train(cfg.override({"model.bank": bank}), tmp_path / bank, progress=False)
        for bank in ("hebbian", "relu2")
    }
    assert runs["hebbian"].scores["recall_accuracy"] >= 0.95 and runs["relu2"].scores["recall_accuracy"] < 0.15


def test_a_converted_run_starts_with_the_same_logits_and_brings_its_synapses_in(finished, tmp_path):
    out, ids = tmp_path / "my bio", torch.arange(30)[None]
    done = cli("convert", finished.path, "synapse.tau_rrp=100", "train.steps=8", "--out", out, "--ramp", 8)
    assert done.returncode == 0, done.stderr
    assert json.loads((out / "config.json").read_text())["synapse"]["tau_rrp"] == 100
    assert_near(nb.Run(out).model()(ids)[0], finished.model()(ids)[0], 1e-5)
    run = nb.train(nb.Config.load(out / "config.json"), out, progress=False)
    strengths = [
        [float(value) for name, value in run.model(step).state_dict().items() if "strength" in name]
        for step in (0, 4, 8)
    ]
    assert strengths == [[0] * 4, [0.5] * 4, [1] * 4]
    for to, message in (
        ("synaptic", "only softmax"),
        ("hebbian", "fast weights go on one bank"),
        ("boi", "did you mean 'bio'"),
    ):
        with pytest.raises(nb.NeurobenchError, match=message):
            nb.convert(run, tmp_path / "other", to)
    assert not (tmp_path / "other").exists()
