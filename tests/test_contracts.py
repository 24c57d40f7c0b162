"""The contracts, for every attention, bank and backend; and proof that each check can fail."""

from itertools import product

import pytest
import torch

import neurobench as nb
from neurobench import checks
from neurobench.registry.names import attentions, banks

VARIANTS = [
    {"model.positions": "learned"},
    {"model.n_heads": 6, "model.n_kv_heads": 2},
    {"model.d_model": 32, "model.n_heads": 8, "model.n_kv_heads": 2},
    {"model.n_heads": 3, "model.n_kv_heads": 1, "model.tie_head": False},
    {"model.window": 1},
    {"model.window": 80},
]


def grid():
    """All of it, except that the two long contracts meet each member once on each backend, not in every pair."""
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


def test_members_own_the_settings_that_the_registry_lists():
    for entry in [*banks.values(), *attentions.values()]:
        assert entry.load().Settings is entry.settings


def ignores_reset(self, x, state, span):
    states = nb.kernels.scan(torch.tensor(0.9, device=x.device), x, state.get("s"))
    return states, {"s": states[:, -1]}


def counts_calls(self, x, state, span):
    self.calls += self.training
    return x, {}


BROKEN = {
    "causal": lambda self, x, state, span: (x + x.mean(1, keepdim=True), {}),
    "independent": lambda self, x, state, span: (x - x.mean(0), {}),
    "pure": counts_calls,
    "streams": lambda self, x, state, span: (self.recur(x.sigmoid(), x, {}, span)[0], {}),
    "resets": ignores_reset,
    "bounded": lambda self, x, state, span: (x, self.recur(torch.ones_like(x), x, state, span)[1]),
    "backends_agree": lambda self, x, state, span: (x if x.dtype == torch.float64 else x.bfloat16().float(), {}),
    "knobs_act": lambda self, x, state, span: (x, {}),
}


@pytest.mark.parametrize("contract", BROKEN)
def test_check_bank_catches_a_bank_that_breaks(contract):
    @nb.register_bank("broken")
    class Broken(nb.Bank):
        class Settings(nb.Settings):
            unused: float = nb.setting(1.0, "Read by nothing")

        forward = BROKEN[contract]

        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.register_buffer("calls", torch.zeros(()))

    cfg = nb.Config.load("quick", checks.SMALL | {"model.bank": "broken"})
    with pytest.raises(checks.ContractError):
        getattr(checks, contract)(cfg)
    with pytest.raises(checks.ContractError, match="bank 'broken' fails the check"):
        nb.check_bank("broken")
