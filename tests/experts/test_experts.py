"""The `moe` bank: its kernels, its variants, and its lifecycle."""

import copy
import json

import pytest
import torch
from helpers import assert_near, assert_same_bits
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench import checks
from neurobench.config.mechanisms import mechanisms
from neurobench.experts import kernel as routing
from neurobench.experts.lifecycle import Event, ExpertLifecycle, decide, with_moments
from neurobench.experts.settings import MoeSettings
from neurobench.kernels import use
from neurobench.layers.layer import StepEnd
from neurobench.layers.signals import Edit
from neurobench.model.sampling import Decoder
from neurobench.model.sizing import count_parameters, matched_width, step_flops
from neurobench.trainer.gradients import Objective
from neurobench.trainer.learner import Learner, _telemetry
from neurobench.trainer.world import World

IDS = torch.randint(50, (4, 48), generator=torch.Generator().manual_seed(0))
END = StepEnd(0, torch.zeros(()), {}, {}, [])
SPLIT, MERGE = Event("split", 0, 4), Event("merge", 1, 2)
HASTY = {"splitmerge_warmup": 2, "splitmerge_every": 2, "splitmerge_cooldown": 4, "splitmerge_ramp": 3}
VARIANTS = [
    {"router": "snare", "expert": "swiglu", "lateral_gain": 0.5, "top_k": 1},
    {"router": "ultrametric", "top_k": 0},
    {"expert": "hebbian"},
]


def config(others=None, **moe):
    small = checks.SMALL | {"model.bank": "moe", "model.n_layers": 1, "train.device": "cpu", "train.warmup": 0}
    return nb.Config.load("quick", small | {"moe": moe} | (others or {}))


def learner_of(cfg):
    return Learner(nb.build_model(cfg), cfg, World(torch.device("cpu")))


def learn(learner, steps):
    for _ in range(steps):
        learner.learn({"ids": IDS[None, :, :16], "targets": IDS[None, :, 1:17], "tokens": torch.tensor(64.0)})
    return learner.model.blocks[0].bank


@torch.no_grad()
def moves(model, event):
    """The change in the logits at each step of `event`."""
    bank, outputs = model.blocks[0].bank, [model(IDS)[0]]
    ExpertLifecycle(bank, END).begin([event])
    while bank.lineage.left:
        ExpertLifecycle(bank, END).ease()
        outputs.append(model(IDS)[0])
    return torch.stack(outputs).diff(dim=0).flatten(1)


LOGITS = st.integers(1, 7).flatmap(
    lambda slots: st.lists(
        st.lists(st.sampled_from([-torch.inf, 0.0, 1.0, 2.0, torch.nan]), min_size=slots, max_size=slots), min_size=1
    )
)


@given(LOGITS, st.integers(1, 7), st.sampled_from([1, 200]), st.sampled_from([torch.float32, torch.bfloat16]))
def test_rust_routes_as_the_reference_does_and_drops_no_token(logits, count, repeats, dtype):
    logits, results = torch.tensor(logits).repeat(repeats, 1), []
    count = min(count, logits.shape[1])
    for backend in ("reference", "rust"):
        with use(backend):
            chosen = routing.choose(logits, count)
            results.append((chosen, plan := routing.sort_tokens(logits.to(dtype), chosen, count, logits.shape[1])))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.equal(chosen.sum(1), (logits != -torch.inf).sum(1).clamp(max=count))
    assert torch.equal(plan.source[plan.place[chosen]], chosen.flatten().nonzero()[:, 0])


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_contracts_hold_for_each_variant_in_the_middle_of_an_event(variant, monkeypatch):
    perturbed = checks.perturbed_model

    def in_an_event(cfg):
        bank = (model := perturbed(cfg)).blocks[0].bank
        with torch.no_grad():
            ExpertLifecycle(bank, END).begin([SPLIT, MERGE])
            ExpertLifecycle(bank, END).ease()
            bank.blend.fill_(0.4)
        return model

    checks.knobs_act(config(**variant))
    monkeypatch.setattr(checks, "perturbed_model", in_an_event)
    for contract in checks.CONTRACTS[:-1]:
        contract(config({"model.attention": "none"}, **variant))


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_a_compiled_pass_gives_the_same_and_is_not_compiled_again_at_an_event(variant):
    torch.compiler.reset()
    model = checks.perturbed_model(config({"model.attention": "none"}, **variant)).train()
    objective, backend = Objective(model, False), "eager" if "hebbian" in variant.values() else "aot_eager"
    compiled = torch.compile(objective, fullgraph=True, dynamic=False, backend=backend)

    def logged(run):
        return _telemetry(run(IDS, IDS, None, {})[3])

    compiled(IDS, IDS, None, {})[0].backward()
    assert logged(compiled) == pytest.approx(logged(objective), rel=1e-5)
    with torch.no_grad():
        ExpertLifecycle(model.blocks[0].bank, END).begin([SPLIT, MERGE])
        ExpertLifecycle(model.blocks[0].bank, END).ease()
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(IDS, IDS, None, {})[:2], objective(IDS, IDS, None, {})[:2])
        assert logged(compiled) == pytest.approx(logged(objective), rel=1e-5)


def test_the_energy_of_synapses_and_that_of_experts_are_logged_apart():
    learner = learner_of(config({"model.attention": "synaptic"}))
    experts = learner.model.blocks[0].bank.metabolism.energy[:4].mean().item()
    learn(learner, 1)
    metrics = learner.take_metrics()
    assert metrics["bank.energy/layer_0"] == pytest.approx(experts) and metrics["attention.energy/layer_0"] > experts
    assert "energy/layer_0" not in metrics and {"calcium/layer_0", "load/layer_0"} <= metrics.keys()


def test_no_statistic_is_logged_over_another_or_over_the_trainers_own():
    keys = ["bank.up.mean/rate", "bank.down.mean/rate", "bank.mean/grad_norm"]
    logged = _telemetry({f"blocks.0.{key}": torch.tensor([value, 1.0]) for value, key in enumerate(keys)})
    assert logged == {"bank.up.rate/layer_0": 0, "bank.down.rate/layer_0": 1, "bank.grad_norm/layer_0": 2}


@pytest.mark.parametrize(("width", "expert"), [(24, "relu2"), (24, "hebbian"), (128, "swiglu")])
def test_decoding_follows_each_tokens_routing(width, expert):
    model = checks.perturbed_model(config({"model.d_model": width, "model.d_hidden": 256}, expert=expert))
    decoder, ids = Decoder(model), IDS[0, :20].tolist()
    assert_near(torch.stack([decoder.feed([token]) for token in ids]), model(torch.tensor([ids]))[0][0], 1e-5)


@pytest.mark.parametrize("ramp", [1, 4])
@pytest.mark.parametrize(
    "variant", [{}, {"router": "snare"}, {"router": "ultrametric"}, {"expert": "hebbian"}], ids=str
)
def test_with_dense_routing_a_split_and_a_merge_of_twins_change_nothing(variant, ramp):
    learner = learner_of(config(top_k=0, split_noise=0, genome_mutation=0, splitmerge_ramp=ramp, **variant))
    bank, model = learn(learner, 5), learner.model.eval()
    assert moves(model, SPLIT).cumsum(0).abs().max() < 1e-5 and bank.lineage.live == [0, 1, 2, 3, 4]

    assert moves(model, Event("merge", 0, 4, share=0.5)).cumsum(0).abs().max() < 1e-5
    assert bank.lineage.live == [1, 2, 3, 4] and not bank.up.weight[0].any()


@pytest.mark.parametrize("router", ["linear", "snare", "ultrametric"])
def test_under_top_2_no_step_of_an_event_is_over_a_fifth_of_a_plain_clones(router):
    learn(learner := learner_of(config(router=router)), 20)
    trained, plain = learner.model.eval(), nb.build_model(config(router=router, sm_function_preserving=False)).eval()
    plain.load_state_dict(trained.state_dict())
    clone = moves(plain, SPLIT)
    for event in (SPLIT, MERGE):
        steps = moves(copy.deepcopy(trained), event)
        assert 0 < steps.norm(dim=1).max() <= clone.norm() / 5 and steps.abs().max() <= clone.abs().max() / 5


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_moments_and_carried_state_follow_the_weights(optimizer):
    options = {"train.optimizer": optimizer, "train.carry_state": True, "model.attention": "none"}
    learner = learner_of(config(options, expert="hebbian", splitmerge_ramp=1, split_noise=0))
    bank, fast = learn(learner, 3), learner.state["blocks.0.bank.fast"]
    end = StepEnd(3, END.loss, {}, {"fast": fast}, learner.optimizers)
    before = copy.deepcopy(after := with_moments([bank.down.weight], learner.optimizers))
    with torch.no_grad():
        ExpertLifecycle(bank, end).begin([Event("split", 3, 4), Event("merge", 1, 2, share=0.25)])
        ExpertLifecycle(bank, end).ease()
    assert len(after) == (3 if optimizer == "adamw" else 2) and torch.equal(fast[:, 4], fast[:, 3])
    for old, new in zip(before, after, strict=True):
        assert old[3].any() and torch.equal(new[4], old[3]) and not new[1].any()
        assert_near(new[2], 0.75 * old[2] + 0.25 * old[1], 1e-6)
    assert bank.metabolism.genome[3].any() and not torch.equal(*bank.metabolism.genome[3:5]), "it learns and mutates"
    assert not learn(learner, 2).down.weight[[1, 5]].any(), "empty slots stay empty"


@given(
    st.lists(st.none() | st.sampled_from([0.0, 0.1, 0.2, 0.5, 0.9]), min_size=8, max_size=8), st.sets(st.integers(0, 7))
)
def test_a_round_keeps_the_rules(levels, resting):
    health = {slot: level for slot, level in enumerate([*levels, 0.0, 0.1]) if level is not None}
    events = decide(health, resting, torch.eye(10).tolist(), MoeSettings(max_experts=10))
    involved = [slot for event in events for slot in event[1:3] if slot >= 0]
    assert len(involved) == len(set(involved)) and not resting & {event.slot for event in events}
    assert len(health) + sum(1 if event.kind == "split" else -1 for event in events) >= 2
    for kind, slot, other, *_ in events:
        assert kind == {0.0: "reset", 0.1: "merge", 0.2: "merge", 0.9: "split"}[health[slot]]
        assert health[other] >= health[slot] if kind == "merge" else other not in health


def test_every_delayed_setting_changes_a_longer_run():
    moved = {
        "target_experts": 12,
        "energy_fill": 0.01,
        "energy_cost_rel": 0.05,
        "energy_bias": 3,
        "splitmerge_every": 0,
        "max_experts": 6,
        "splitmerge_warmup": 7,
        "splitmerge_cooldown": 9,
        "split_health_min": 2,
        "merge_health_max": 0.1,
        "reset_health_max": 0.55,
        "merge_cosine_threshold": -1,
        "split_noise": 0.5,
        "sm_function_preserving": False,
        "splitmerge_ramp": 1,
        "use_neuroscore": True,
        "xi_dim": 0,
        "genome_mutation": 3,
    }
    assert {f"moe.{name}" for name in moved} == {key for key, role in MoeSettings.roles().items() if role.delayed}

    def logits(cfg):
        learn(learner := learner_of(cfg), 14)
        return learner.model.eval()(IDS)[0]

    usual = logits(cfg := config(merge_health_max=0.6, split_health_min=0.7, energy_bias=1, **HASTY))
    for name, value in moved.items():
        assert (logits(cfg.override({f"moe.{name}": value})) - usual).abs().max() > 1e-4, name


@pytest.mark.parametrize("options", [{"train.optimizer": "adamw", "moe.expert": "hebbian"}, {}], ids=str)
def test_a_run_stopped_in_the_middle_of_an_event_resumes_to_the_same_bits(tiny, tmp_path, options):
    moe = HASTY | {"merge_health_max": 0.6, "split_health_min": 0.7}
    training = {"train.carry_state": True, "train.decay_steps": 12, "train.eval_every": 3}
    cfg = tiny.override({"model.bank": "moe", "moe": moe} | training | options)
    stopped = nb.train(cfg.override({"train.steps": 3}), tmp_path / "broken", progress=False)
    assert stopped.model().blocks[0].bank.lineage.left == 1
    resumed, whole = (nb.train(cfg, tmp_path / name, progress=False) for name in ("broken", "whole"))
    assert_same_bits(resumed, whole)
    assert {event.kind for event in whole.model().blocks[0].bank.lineage.events} == {"split", "merge"}
    child = nb.train(cfg.override({"train.init_from": whole.path, "train.steps": 1}), tmp_path / "child")
    assert child.model(0).blocks[0].bank.census() == whole.model().blocks[0].bank.census()
    names = "load energy health gini dead_fraction efficiency specialisation resilience neuroscore experts"
    assert whole.metrics[[f"{name}/layer_1" for name in names.split()]].notna().all(axis=None)


def test_empty_slots_cost_no_products_and_sizes_count_what_a_token_meets():
    def products(cfg):
        with torch.profiler.profile(with_flops=True) as profile:
            learn(learner_of(cfg), 1)
        found = [event for event in profile.events() if event.name in ("aten::mm", "aten::baddbmm", "aten::bmm")]
        return [
            event.flops for event in found if any("grouped" in name or "GroupedMuon" in name for name in callers(event))
        ]

    def callers(event):
        return [event.name, *callers(event.cpu_parent)] if event else []

    few, many = (config({"model.d_hidden": 400, "train.precision": "bf16"}, max_experts=slots) for slots in (4, 40))
    assert len(counted := products(few)) == 4 * 2 * 3 + 2 * 5 * 3 and products(many) == counted
    dense = many.override({"model.bank": "relu2"})
    assert step_flops(many) == step_flops(dense) and count_parameters(many) > 10 * count_parameters(dense)
    assert matched_width(few, count_parameters(dense)) in range(392, 401)


def test_the_signals_can_be_read_and_edited():
    model = checks.perturbed_model(config())
    traced = nb.trace(model, IDS[0])
    assert_near(traced.logits, model(IDS[:1])[0][0], 1e-6)
    assert traced[0, "alive"].tolist() == [True] * 4 + [False] * 4 and ((traced[0, "routing"] > 0).sum(1) == 2).all()
    assert torch.equal(traced[0, "hidden"].view(48, 8, -1).any(2), traced[0, "routing"] > 0)
    silenced = []
    for name in ("routing", "hidden"):
        with nb.tap(model, edit=lambda _: Edit(True, 0.0), names=[name]):
            silenced.append(model(IDS[:1])[0][0])
    assert torch.equal(*silenced) and (silenced[0] - traced.logits).abs().max() > 0.01


def test_synapse_settings_act_for_hebbian_experts_alone():
    cfg = config({"synapse.consolidate_every": 2, "synapse.eta_slow": 5, "train.lr": 1e-9}, expert="hebbian")
    assert nb.Config.stored(json.loads(json.dumps(cfg.nested()))).override({}) == cfg
    before = learn(learner := learner_of(cfg), 1).down.weight.clone()
    changes = (learn(learner, 1).down.weight - before).flatten(1).norm(dim=1)
    assert changes[:4].min() > 1e-4 and not changes[4:].any()
    for others, moe, cause in [
        ({"synapse.camkii_gain": 2}, {}, "moe.expert is relu2"),
        ({"synapse.base_bank": "swiglu"}, {"expert": "hebbian"}, "model.bank is moe"),
        ({}, {"splitmerge_every": 0, "genome_mutation": 1}, "moe.splitmerge_every is off"),
    ]:
        with pytest.raises(nb.NeurobenchError, match=f"cannot act here, because {cause}"):
            config(others, **moe)
    rows = {"moe", "moe.splitmerge_every", "moe.router=snare", "moe.router=ultrametric", "moe.xi_dim"}
    assert rows <= mechanisms().keys()
