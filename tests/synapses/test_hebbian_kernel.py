import pytest
import torch
from helpers import assert_near
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import SIZES, TOLERANCE, Boundary, Compiled, OnBackends, agree, draw, only_on

from neurobench.kernels import use
from neurobench.synapses.hebbian.latch import CONSTANTS, Latch, consolidation_gain
from neurobench.synapses.hebbian.store import read_and_write


class TestLatch(OnBackends):
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    @pytest.mark.parametrize("bistable", [False, True])
    def test_latch(self, bistable, dtype):
        output, key, chance, state = draw(0, (2, 45, 21), (2, 45), (2, 45), (2, 4, 21))
        given = (
            (output * torch.linspace(0.1, 2, 21) ** 2).to(dtype),
            key.abs(),
            state.sigmoid(),
            chance > 2,
            chance > -1,
        )
        latch = Latch(1.2, 0.8, 0.5, bistable)
        with use("reference"):
            gain, last, levels = consolidation_gain(latch, given[0].double(), *given[1:], watched=True)
        with use(self.backend):
            ours = consolidation_gain(latch, *(tensor.to(self.device) for tensor in given), watched=True)
        for actual, expected in zip([*ours[:2], *ours[2].values()], [gain, last, *levels.values()], strict=True):
            assert_near(actual, expected, TOLERANCE[actual.dtype])
        assert levels["camkii"].max() > 0.7

    @only_on("interpreter")
    def test_a_wrong_latch_forward_is_caught_on_first_use(self, monkeypatch):
        from neurobench.synapses.hebbian import triton as module

        self.assert_caught_on_first_use(
            monkeypatch,
            module,
            "latch_forward",
            lambda: consolidation_gain(Latch(), torch.ones(1, 2, 5), torch.ones(1, 2)),
        )

    @only_on("rust", "interpreter")
    @pytest.mark.parametrize("name", CONSTANTS._fields)
    def test_each_constant_reaches_the_kernel(self, name, monkeypatch):
        output, key, state = draw(0, (4, 20, 5), (4, 20), (4, 4, 5))
        given = (
            Latch(bdnf_gamma=0.5, bistable="leaky" not in name),
            output * torch.tensor([0.1, 0.3, 1, 3, 9]),
            key.abs(),
            state.sigmoid(),
        )
        with use("reference"):
            usual = consolidation_gain(*given)[0]
            changed = CONSTANTS._replace(**{name: 0.8 * getattr(CONSTANTS, name)})
            monkeypatch.setattr("neurobench.synapses.hebbian.latch.CONSTANTS", changed)
            expected = consolidation_gain(*given)[0]
        with use(self.backend):
            actual = consolidation_gain(given[0], *(tensor.to(self.device) for tensor in given[1:]))[0]
        assert (actual.cpu() - expected).norm() < 0.1 * (usual - expected).norm()


class TestCompiled(Compiled):
    @pytest.mark.parametrize(("dtype", "bistable"), [(torch.float32, True), (torch.bfloat16, False)])
    def test_latch(self, dtype, bistable, compiled):
        consolidation_gain(
            Latch(bistable=bistable), torch.ones(1, 9, 64, dtype=dtype), torch.ones(1, 9), watched=bistable
        )
        assert len(compiled) == 1


@given(st.integers(3, 200), st.integers(1, 20), SIZES, st.floats(0.3, 0.999), st.booleans())
def test_fast_weights(time, rank, units, decay, masked):
    query, key, value, store, chance = draw(time, *[(2, time, rank)] * 2, (2, time, units), (2, rank, units), (2, time))
    masks = (chance > 2, chance > -0.5) if masked else (None, None)

    def stored(query, key, value, log_decay):
        return read_and_write(query, key, value, log_decay, store.to(query), *masks)

    agree(stored, [query, key, value, torch.tensor([decay]).log()])


class TestBoundary(Boundary):
    refused = {"must be one number": lambda: read_and_write(*torch.ones(3, 1, 2, 3), torch.zeros(2))}
    kernels = {"store": (lambda *x: read_and_write(*x, x[0].new_tensor(-0.1))[0], [(2, 5, 3), (2, 5, 3), (2, 5, 4)])}
