import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import DTYPES, Boundary, Compiled, OnBackends, draw, only_on, outputs_and_gradients

import neurobench as nb
from neurobench.kernels.scan import scan, scan_forward


class TestScan(OnBackends):
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_scan(self, shape, dtype):
        decay, update, initial = draw(0, shape, shape, (shape[0], shape[2]))
        states, *_ = self.agree(scan, [(decay + 2).sigmoid().to(dtype), update.to(dtype), initial])
        assert states.dtype == torch.float32

    def test_any_shape(self):
        @settings(max_examples=self.examples)
        @given(st.tuples(st.integers(1, 3), st.integers(2, 140), st.integers(2, 70)), st.integers(0, 999))
        def check(shape, seed):
            decay, update, initial = draw(seed, shape, shape, (shape[0], shape[2]))
            self.agree(scan, [decay.tanh(), update, initial])  # any decay that does not grow, negative ones too

        check()

    def test_strided_and_broadcast_views(self):
        decay, update, initial = draw(0, (3, 40, 50), (50, 20, 3), (50, 3))
        self.agree(lambda a, u, s: scan(a.sigmoid()[:, ::2], u.permute(2, 1, 0), s.T), [decay, update, initial])
        self.agree(lambda a, u: scan(a.sigmoid(), u[..., 3:21]), [decay[0, 0, :18], decay])

    def test_the_operator_describes_itself_truly_to_the_compiler(self):
        inputs = (x.sigmoid().to(self.device).requires_grad_() for x in draw(0, (2, 19, 5), (2, 19, 5), (2, 5)))
        torch.library.opcheck(scan_forward.custom, (*inputs, self.backend))

    @only_on("interpreter")
    def test_the_tested_shapes_reach_one_segment_and_several(self):
        from neurobench.kernels.triton.primitives import plan

        assert [plan(*shape, 4).segments for shape in [(2, 33, 530), (1, 129, 37), (1, 8192, 4)]] == [1, 2, 32]

    @only_on("interpreter")
    def test_a_wrong_scan_backward_is_caught_on_first_use(self, monkeypatch):
        from neurobench.kernels.triton import scan as module

        self.assert_caught_on_first_use(monkeypatch, module, "scan_backward", lambda: scan(*torch.rand(2, 2, 3, 5)))


class TestCompiled(Compiled):
    @pytest.mark.parametrize(("dtype", "shape"), Compiled.cases)
    def test_scan(self, dtype, shape, compiled):
        outputs_and_gradients(scan, [torch.ones(shape, dtype=dtype)] * 2)
        assert len(compiled) == (4 if shape[1] > 1 else 2)


class TestBoundary(Boundary):
    kernels = {"scan": (lambda a, u, s: scan(a.tanh(), u, s), [(2, 5, 3), (2, 5, 3), (2, 3)])}
    refused = {"one device": lambda: scan(torch.ones(3), torch.ones(1, 2, 3, device="meta"))}


def test_offsets_past_32_bits(tmp_path):
    sparse = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2**32 + 64, dtype=torch.bfloat16)
    update = sparse.as_strided((2, 2, 16), (2**32, 16, 1))
    update[1] = 1
    assert scan(torch.ones_like(update), update)[:, :, 0].tolist() == [[0, 0], [1, 2]]


def test_large_outputs_behave_as_ordinary_tensors():
    update = torch.ones(1, 1100, 1000, requires_grad=True)
    states = scan(torch.tensor(0.5), update)
    (states + 0).sum().backward()
    assert update.grad[0, 0, 0] == 2
    with torch.inference_mode():
        assert scan(torch.tensor(0.5), update).mul_(2)[0, -1, -1] == 4


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 3), (2, 3)], "batch, time, channels"),
        ([(2, 3, 4), (2, 3, 5)], "decay \\(2, 3, 4\\)"),
        ([(2, 3, 4), (2, 3, 4), (3, 4)], "initial must have"),
    ],
)
def test_wrong_shapes_are_named(shapes, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        scan(*map(torch.zeros, shapes))
