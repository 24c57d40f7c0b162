"""The contracts, for every attention, bank and backend; and proof that each check can fail."""

from itertools import product

import pytest
import torch

import neurobench as nb
from neurobench import checks
from neurobench.analysis.ablation import ablate_neurons
from neurobench.registry.names import attentions, banks
from neurobench.widgets.views import neuron_card

VARIANTS = [
    {"model.positions": "learned"},
    {"model.n_heads": 6, "model.n_kv_heads": 2},
    {"model.d_model": 32, "model.n_heads": 8, "model.n_kv_heads": 2},
    {"model.n_heads": 3, "model.n_kv_heads": 1, "model.tie_head": False},
    {"model.window": 1},
    {"model.window": 80},
]


def grid():
    """All of it, except that the two long contracts meet each layer once on each backend, not in every pair."""
    long, each_once = (checks.bounded, checks.knobs_act), [*product(banks, ["none"]), *product(["relu2"], attentions)]
    for bank, attention, backend, contract in product(banks, attentions, ["reference", "auto"], checks.CONTRACTS):
        if contract not in long or (bank, attention) in each_once or (backend, contract) == ("auto", checks.bounded):
            yield pytest.param(
                bank, attention, backend, contract, id=f"{bank}-{attention}-{backend}-{contract.__name__}"
            )


@pytest.mark.parametrize(("bank", "attention", "backend", "contract"), list(grid()))
def test_contract(bank, attention, backend, contract):
    with nb.kernels.use(backend):
        contract(nb.Config.load("quick", checks.SMALL | {"model.bank": bank, "model.attention": attention}))


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_contracts_hold_for_each_model_option(variant):
    assert len(nb.check_bank("selective", variant)) == len(checks.CONTRACTS)


def test_layers_declare_what_the_registry_lists():
    assert all(entry.load().Settings is entry.settings for entry in [*banks.values(), *attentions.values()])
    assert all(entry.load().rotary == entry.rotary for entry in attentions.values())


def ignores_reset(self, x, state, span):
    states = nb.kernels.scan(torch.tensor(0.9, device=x.device), x, state.get("s"))
    return states, {"s": states[:, -1]}


def counts_calls(self, x, state, span):
    self.calls += self.training
    return x, {}


def trims_when_fast(self, x, state, span):
    weight = torch.ones(self.shape.d_model, device=x.device)
    return (x if nb.kernels.backend_for(x) == "reference" else x[..., : len(weight)]) * weight, {}


class Panic(BaseException): ...


def panics(self, x, state, span):
    if x.shape[2] != self.shape.d_model:
        raise Panic
    return x, {}


def keeps_everything(self, x, state, span):
    return x, {"inputs": torch.cat([state.get("inputs", x[:, :0]), x], 1)}


BROKEN = {
    "backends_refuse": trims_when_fast,
    "backends_refuse, with an ordinary exception": panics,
    "backends_refuse, and the output is as wide as the input": lambda self, x, state, span: (x[..., :1], {}),
    "bounded, in size": keeps_everything,
    "causal": lambda self, x, state, span: (x + x.mean(1, keepdim=True), {}),
    "independent": lambda self, x, state, span: (x - x.mean(0), {}),
    "pure": counts_calls,
    "streams": lambda self, x, state, span: (self.recur(x.sigmoid(), x, {}, span)[0], {}),
    "resets": ignores_reset,
    "bounded": lambda self, x, state, span: (x, self.recur(torch.ones_like(x), x, state, span)[1]),
    "backends_agree": lambda self, x, state, span: (x if x.dtype == torch.float64 else x.bfloat16().float(), {}),
    "knobs_act": lambda self, x, state, span: (x, {}),
}


@pytest.mark.parametrize("slot", ["bank", "attention"])
@pytest.mark.parametrize("contract", BROKEN)
def test_the_check_catches_a_layer_that_breaks(contract, slot):
    @getattr(nb, f"register_{slot}")("broken")
    class Broken(getattr(nb, slot.title())):
        class Settings(nb.Settings):
            unused: float = nb.setting(1.0, "Read by nothing")

        forward = BROKEN[contract]

        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.register_buffer("calls", torch.zeros(()))

    cfg = nb.Config.load("quick", checks.SMALL | {f"model.{slot}": "broken"})
    with pytest.raises(checks.ContractError):
        getattr(checks, contract.partition(",")[0])(cfg)
    with pytest.raises(checks.ContractError, match=f"{slot} 'broken' fails the check"):
        getattr(nb, f"check_{slot}")("broken")


def voltages(self, x, state, span, edits=None, each=lambda v: v):
    """A leaky voltage as a loop over tokens: the last, and all of them as a signal."""
    current, history = self.up(x), []
    v = state.get("v", torch.zeros_like(current[:, 0]))
    for t in range(x.shape[1]):
        v = each(0.5 * (v if span.reset is None else v * ~span.reset[:, t, None]).tanh() + current[:, t])
        for where, value in (edits or {}).values():
            v = torch.where(where[:, t], value[:, t], v)
        history.append(v)
    return v, {"v": torch.stack(history, 1)}


def edit_is_dropped(self, x, state, span):
    v, signals = voltages(self, x, state, span)
    self.signal("v", signals["v"])
    return self.down(signals["v"]), {"v": v}


def edit_after_the_loop(self, x, state, span):
    v, signals = voltages(self, x, state, span)
    return self.down(self.signal("v", signals["v"])), {"v": v}


def edit_only_in_the_state(self, x, state, span):
    v = self.signal("v", voltages(self, x, state, span)[1]["v"])
    return self.down(v), {"v": v[:, -1]}


def edit_carried_by_another(self, x, state, span):
    v = self.signal("v", voltages(self, x, state, span)[1]["v"])
    smooth, kept = self.recur(x.new_tensor(0.5), v, state, span)
    return self.down(smooth), kept | {"v": v[:, -1]}


def signal_in_the_loop(self, x, state, span):
    v, signals = voltages(self, x, state, span, each=lambda v: self.signal("v", v))
    return self.down(signals["v"]), {"v": v}


def two_recurrences(self, x, state, span, name="state"):
    fast, first = self.recur(x.new_tensor(0.5), self.up(x), state, span)
    slow, second = self.recur(x.new_tensor(0.9), fast.tanh(), state, span, name)
    return self.down(fast - slow), first | second


def hard_spike(self, x, state, span):
    return self.down((self.up(x) > 0).to(x)), {}


def hard_gate(self, x, state, span):
    gate, value = self.both(x).chunk(2, -1)
    return self.down(self.up(x) + (gate > 0) * value), {}


def edit_enters_the_loop(self, x, state, span):
    v, signals = self.recurrent_signals(lambda edits: voltages(self, x, state, span, edits))
    return self.down(self.signal("hidden", signals["v"])), {"v": v}


def read_only(self, x, state, span):
    v, signals = voltages(self, x, state, span)
    return self.down(self.show("v", signals["v"])), {"v": v}


def token_shift(self, x, state, span):
    drive = self.signal("drive", self.up(x))
    before = torch.cat([state.get("last", torch.zeros_like(drive[:, 0]))[:, None], drive[:, :-1]], 1)
    return self.down(drive + (before if span.reset is None else before * ~span.reset[..., None])), {
        "last": drive[:, -1]
    }


def two_named_recurrences(self, x, state, span):
    return two_recurrences(self, x, state, span, "slow")


def own_model(forward, slot="bank"):
    @getattr(nb, f"register_{slot}")("own")
    class Own(getattr(nb, slot.title())):
        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.up, self.down = self.linear(shape.d_model, shape.d_hidden), self.linear(shape.d_hidden, shape.d_model)
            self.both = self.linear(shape.d_model, 2 * shape.d_hidden) if forward is hard_gate else None

    Own.forward = forward
    return checks.perturbed_model(nb.Config.load("quick", checks.SMALL | {f"model.{slot}": "own"}))


MISLEADING = {
    edit_is_dropped: "'v' does not change the logits.*recurrent_signals",
    edit_after_the_loop: "'v' is carried, but an edit does not reach later tokens.*recurrent_signals",
    edit_only_in_the_state: "'v' is carried, but an edit does not reach later tokens",
    signal_in_the_loop: "'v' has the shape .* not inside a loop",
    two_recurrences: 'two signals named .*name="slow"',
}
CAUGHT_ONLY_BY_THE_CHECK = {
    edit_carried_by_another: "'v' acts otherwise if the text is cut",
    hard_spike: "no gradient reaches .*bank.up.weight.*surrogate",
    hard_gate: "no gradient reaches blocks.0.bank.both.weight",
}


@pytest.mark.parametrize(("forward", "message"), (MISLEADING | CAUGHT_ONLY_BY_THE_CHECK).items())
def test_check_bank_fails_a_misleading_bank_and_shows_the_way(forward, message):
    own_model(forward)
    with pytest.raises(checks.ContractError, match=message):
        nb.check_bank("own")


@pytest.mark.parametrize("forward", [edit_is_dropped, edit_after_the_loop, edit_only_in_the_state, hard_spike])
def test_check_attention_fails_the_same_though_the_bank_after_it_carries_an_edit_on(forward):
    own_model(forward, "attention")
    with pytest.raises(checks.ContractError, match=MISLEADING.get(forward, "no gradient reaches .*attention.up")):
        nb.check_attention("own")


@pytest.mark.parametrize(("forward", "message"), [*MISLEADING.items(), (read_only, "'v' can be read but not edited")])
def test_an_intervention_that_would_mislead_is_refused_without_the_check(forward, message):
    model = own_model(forward)
    with pytest.raises(nb.NeurobenchError, match=message):
        nb.intervene(model, range(9), nb.Intervention("zero", 0, at=2, signal="v"))
    assert not any(getattr(module, "taps", None) or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("forward", "signal"), [(edit_enters_the_loop, "v"), (token_shift, "drive"), (two_named_recurrences, "slow")]
)
def test_the_ways_that_the_messages_show_pass_and_their_edits_reach_later_tokens(forward, signal):
    model = own_model(forward)
    nb.check_bank("own")
    effect = nb.intervene(model, range(9), nb.Intervention("zero", -1, at=2, signal=signal))
    change = (effect.after.logits - effect.before.logits).abs().amax(1)
    assert change[:2].max() < 1e-5 and change[2:4].min() > 1e-2


def test_an_edit_is_not_refused_for_weights_that_are_still_zero():
    model = own_model(edit_enters_the_loop)
    for block in model.blocks:
        block.bank.down.weight.data.zero_()
    assert nb.intervene(model, range(9), nb.Intervention("zero", 0, at=2, signal="v")).loss_change == 0


def test_an_attention_and_a_bank_cannot_share_a_signals_name():
    own_model(lambda self, x, state, span: (self.signal("energy", x), {}))
    with pytest.raises(
        checks.ContractError, match="the attention and the bank of layer 0 both have a signal named 'energy'"
    ):
        nb.check_bank("own", {"model.attention": "synaptic"})


def test_a_signal_that_can_only_be_read_has_no_cost_of_ablation(tiny, tmp_path):
    run = nb.train(tiny.override({"model.bank": "hebbian"}), tmp_path / "run", progress=False)
    with pytest.raises(nb.NeurobenchError, match="can be read but not edited"):
        ablate_neurons(run, 0, [1], "fast_weight_norm")
    assert "cost" not in neuron_card(run, run.step, 0, 1, "fast_weight_norm")
    assert "cost" in neuron_card(run, run.step, 0, 1, "fast_read")
