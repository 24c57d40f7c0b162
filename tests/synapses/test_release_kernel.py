import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import (
    Compiled,
    OnBackends,
    draw,
    only_on,
    outputs_and_gradients,
)

from neurobench.synapses.release.equations import CONSTANTS, ESTIMATORS, at_rest
from neurobench.synapses.release.kernel import ReleaseOptions, synaptic_attend
from neurobench.synapses.release.layer import KineticConstants
from neurobench.synapses.release.settings import ReleaseSettings

EVERYTHING = {"endo_delay": 3, "rab_staging": True, "doc2_rate": 0.2, "lateral_gain": 0.5}

OPTIONS = [
    {"stochastic_train_frac": 0},
    *({"stochastic_mode": mode, "stochastic_tau": 0.7, "stochastic_count_cap": 5} for mode in ESTIMATORS),
    EVERYTHING,
    {"alpha_ca": 8, "buf_on": 3, "energy_cost_rel": 0.47, "endo_delay": 1},  # every clamp binds
]


def release_case(options, shape=(2, 2, 20), window=12, cached=0, dropout=0.0, dtype=torch.float32, seed=0):
    """A function from query, key, value and kinetics to the output, the state and the signals; and its inputs."""
    (batch, heads, time), s = shape, ReleaseSettings(**options)
    keys = (batch, 1, cached + time, 6)
    query, key, value, chance, start = draw(seed, (*shape, 6), keys, keys, (batch, time), (batch, heads, keys[2], 1))
    position = torch.arange(cached, cached + time).repeat(batch, 1)
    position[-1, time // 2 :] = torch.arange(time - time // 2)  # a reset
    state = at_rest(s.endo_delay, key).T.repeat(batch, heads, cached + time, 1)
    state[:, :, :cached] = (0.3 * start[:, :, :cached] + torch.arange(state.shape[3]).cos()).sigmoid()

    def attend(query, key, value, kinetics):
        torch.manual_seed(seed)
        device = query.device
        noisy = (chance > 0).to(device) if s.stochastic_train_frac else None
        lateral = torch.tensor(s.lateral_gain, device=device) if s.lateral_gain else None
        drawn = (s.stochastic_mode, s.stochastic_count_cap, s.stochastic_tau)
        given = ReleaseOptions(noisy, *drawn, lateral, s.lateral_radius, dropout)
        reach = position.clamp(max=window - 1).to(device)
        mixed, last, signals = synaptic_attend(
            query, key, value, kinetics, state.to(device), reach, window, given, time
        )
        return mixed, last, *(signal.detach() for signal in signals.values())

    kinetics = KineticConstants(s, heads, 20)() * torch.linspace(0.8, 1, heads)[:, None]
    return attend, [(1.5 * query).to(dtype), key.to(dtype), value.to(dtype), kinetics]


class TestRelease(OnBackends):
    @pytest.fixture(autouse=True)
    def sizes(self, place):
        self.usual, self.long = ((1, 1, 10), 12) if place == "interpreter" else ((2, 2, 20), 150)

    @pytest.fixture(autouse=True)
    def one_seed_on_every_device(self, monkeypatch):
        monkeypatch.setattr(
            "neurobench.synapses.release.kernel.draw_seed", lambda _, like: torch.tensor(2**40 + 5).to(like.device)
        )

    @pytest.mark.parametrize("options", OPTIONS, ids=str)
    def test_release(self, options):
        self.agree(*release_case(options, self.usual, window=self.usual[2] - 3, cached=5, dropout=0.2))

    def test_release_over_several_blocks(self, monkeypatch):
        if self.backend == "triton":
            monkeypatch.setattr("neurobench.synapses.release.triton.BLOCK", self.long // 3 + 1)
        self.agree(*release_case(EVERYTHING, (1, 1, self.long), window=self.long // 2, cached=7))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_release_in_half_precision_keeps_float32_state(self, dtype):
        mixed, state, *_ = self.agree(*release_case(OPTIONS[0], (1, 1, 9), dtype=dtype))
        assert (mixed.dtype, state.dtype) == (dtype, torch.float32)

    def test_release_at_any_shape(self):
        sizes = st.integers(2, self.long)

        @settings(max_examples=self.examples // 3)
        @given(sizes, sizes, st.integers(0, self.long // 2), st.sampled_from(OPTIONS[:2] + OPTIONS[4:]))
        def check(time, window, cached, options):
            self.agree(*release_case(options, (1, self.usual[1], time + 2), window, cached, seed=time))

        check()

    @pytest.mark.parametrize("options", OPTIONS[1:4], ids=str)
    def test_extreme_logits_give_finite_gradients(self, options):
        attend, inputs = release_case(options | {"complexin": 0, "doc2_gain": 10}, (1, 1, 8))  # p is 0 or 1
        assert all(tensor.isfinite().all() for tensor in self.run(attend, [300 * inputs[0], *inputs[1:]]))

    def test_a_nan_query_comes_out_and_no_earlier(self):
        attend, inputs = release_case(OPTIONS[0], (1, 1, 8))
        inputs[0][0, 0, 5] = math.nan
        mixed = self.run(attend, inputs)[0][0, 0]
        assert mixed[:5].isfinite().all() and mixed[5].isnan().all()

    @only_on("rust", "interpreter")
    @pytest.mark.parametrize("options", OPTIONS[2:4], ids=str)
    def test_other_constants_reach_the_kernel(self, options, monkeypatch):
        changed = CONSTANTS._make(value * (0.9 - 0.03 * index) + 0.01 for index, value in enumerate(CONSTANTS))
        case = release_case(options | EVERYTHING, self.usual)
        usual = self.run(*case)[0]
        for module in ("equations", "reference", "kernel"):
            monkeypatch.setattr(f"neurobench.synapses.release.{module}.CONSTANTS", changed)
        assert (self.agree(*case)[0] - usual).abs().max() > 1e-2

    @only_on("interpreter")
    def test_a_wrong_synaptic_backward_is_caught_on_first_use(self, monkeypatch):
        from neurobench.synapses.release import triton as module

        attend, inputs = release_case(OPTIONS[0], (1, 1, 4))
        self.assert_caught_on_first_use(monkeypatch, module, "synaptic_backward", lambda: attend(*inputs))


class TestCompiled(Compiled):
    @pytest.mark.parametrize(
        ("options", "time"), [(OPTIONS[0], 1), (OPTIONS[2] | EVERYTHING, 32), (OPTIONS[3], 9)], ids=str
    )
    def test_release(self, options, time, compiled):
        outputs_and_gradients(*release_case(options, (1, 1, time), window=32, dropout=0.1 * (time > 9)))
        assert len(compiled) == 3
