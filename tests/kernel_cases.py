"""What any fast backend must do, as tests that each backend's file inherits."""

import math

import pytest
import torch
from helpers import assert_near
from hypothesis import given, settings
from hypothesis import strategies as st

from neurobench.experts import kernel as routing
from neurobench.kernels import neuron_bank, scan, use
from neurobench.kernels.grouped import grouped

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 5e-3, torch.float16: 1e-3}  # a few roundings of each type
DTYPES = list(TOLERANCE)


def draw(seed, *shapes):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def outputs_and_gradients(function, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    smooth = [output for output in outputs if output.requires_grad]
    weights = [weight.bfloat16().to(smooth[i]) for i, weight in enumerate(draw(1, *(out.shape for out in smooth)))]
    return [*outputs, *torch.autograd.grad(smooth, inputs, weights, allow_unused=True, materialize_grads=True)]


def bank_inputs(shape, parts, dtype=torch.float32, seed=0):
    batch, time, neurons = shape
    projected, parameters, initial = draw(seed, (batch, time, parts, neurons), (3, neurons), (batch, neurons))
    parameters = torch.stack([(parameters[0] - 2).exp(), parameters[1].sigmoid(), parameters[2]])
    return [(1.5 * projected).to(dtype), parameters, initial]


def through_experts(tokens, gates, weights):
    """Route, sort, multiply and collect, with the second slot empty."""
    chosen = routing.choose(gates.index_fill(1, torch.tensor(1, device=gates.device), -torch.inf), 2)
    plan = routing.sort_tokens(tokens, chosen, 2, len(weights) - 1)
    return routing.collect(grouped(routing.spread(tokens, gates, plan), weights, plan.offsets), gates, plan)


def expert_inputs(shape, dtype):
    tokens, (inputs, outputs) = shape[0] * shape[1], (shape[2], shape[1])
    return [tensor.to(dtype) for tensor in draw(3, (tokens, inputs), (tokens, 4), (4, outputs, inputs))]


class KernelCases:
    backend: str
    device, examples = "cpu", 40
    shapes = [(1, 1, 1), (2, 63, 17), (3, 65, 16), (1, 129, 37), (2, 33, 530)]

    def pytest_generate_tests(self, metafunc):
        if "shape" in metafunc.fixturenames:
            metafunc.parametrize("shape", self.shapes, ids=str)

    def run(self, function, inputs):
        with use(self.backend):
            return outputs_and_gradients(function, [tensor.to(self.device) for tensor in inputs])

    def agree(self, function, inputs):
        with use("reference"):
            expected = outputs_and_gradients(function, [tensor.double() for tensor in inputs])
        actual = self.run(function, inputs)
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            assert_near(ours, theirs, TOLERANCE[ours.dtype], f"tensor {index}")
        return actual

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_experts(self, shape, dtype):
        assert not self.agree(through_experts, expert_inputs(shape, dtype))[-1][1].any()

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_scan(self, shape, dtype):
        decay, update, initial = draw(0, shape, shape, (shape[0], shape[2]))
        states, *_ = self.agree(scan, [(decay + 2).sigmoid().to(dtype), update.to(dtype), initial])
        assert states.dtype == torch.float32

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("parts", [3, 4])
    def test_bank(self, shape, parts, dtype):
        reset = draw(2, shape[:2])[0] > 1.7
        hidden, last, *_ = self.agree(
            lambda *x: neuron_bank(*x, reset.to(x[0].device)), bank_inputs(shape, parts, dtype)
        )
        assert (hidden.dtype, last.dtype) == (dtype, torch.float32)

    @pytest.mark.parametrize("kernel", ["scan", "bank"])
    def test_any_shape(self, kernel):
        @settings(max_examples=self.examples)
        @given(st.tuples(st.integers(1, 3), st.integers(2, 140), st.integers(2, 70)), st.integers(0, 999))
        def check(shape, seed):
            decay, update, initial = draw(seed, shape, shape, (shape[0], shape[2]))
            if kernel == "scan":  # any decay that does not grow, negative ones too
                self.agree(scan, [decay.tanh(), update, initial])
            else:
                self.agree(neuron_bank, bank_inputs(shape, 3 + seed % 2, seed=seed))

        check()

    def test_strided_and_broadcast_views(self):
        decay, update, initial = draw(0, (3, 40, 50), (50, 20, 3), (50, 3))
        self.agree(lambda a, u, s: scan(a.sigmoid()[:, ::2], u.permute(2, 1, 0), s.T), [decay, update, initial])
        self.agree(lambda a, u: scan(a.sigmoid(), u[..., 3:21]), [decay[0, 0, :18], decay])
        projected, parameters, initial = bank_inputs((2, 20, 18), 4)
        self.agree(
            lambda x, p, s: neuron_bank(x[:, ::2, :, ::2], p[:, ::2], s[:, ::2]), [projected, parameters, initial]
        )

    def test_slow_decay_does_not_drift_in_bfloat16(self):
        projected, parameters, initial = bank_inputs((1, 8192, 4), 3, torch.bfloat16)
        parameters[0] = -math.log(0.999)
        self.agree(neuron_bank, [projected.abs(), parameters, initial])

    @pytest.mark.parametrize("parts", [3, 4])
    @pytest.mark.parametrize("rate", [0, 1e-9, 20, 100])
    def test_extreme_decay_and_input_give_finite_gradients(self, rate, parts):
        projected, parameters, initial = bank_inputs((1, 70, 5), parts)
        projected[0, 5], projected[0, 9], parameters[0] = 1e4, -1e4, rate
        assert all(tensor.isfinite().all() for tensor in self.run(neuron_bank, [projected, parameters, initial]))

    @pytest.mark.parametrize("part", range(4))
    def test_nan_comes_out_in_its_own_neuron_and_no_earlier(self, part):
        inputs = bank_inputs((2, 20, 18), 4)
        inputs[0][1, 7, part, 3] = math.nan
        hidden = self.run(neuron_bank, inputs)[0]
        assert hidden[1, 7, 3].isnan()
        hidden = hidden.detach().clone()
        hidden[1, 7:, 3] = 0
        assert hidden.isfinite().all()

    def test_dropout_uses_one_mask_in_both_passes(self):
        inputs = bank_inputs((3, 40, 70), 4)
        actual = self.run(lambda *x: neuron_bank(*x, probability=0.25)[0], inputs)
        kept = (actual[0] != 0).cpu()
        assert abs(kept.float().mean() - 0.75) < 0.03
        assert abs((kept[0] & kept[1]).float().mean() - 0.75**2) < 0.04
        with use("reference"):
            expected = outputs_and_gradients(lambda *x: neuron_bank(*x)[0] * kept / 0.75, [x.double() for x in inputs])
        for ours, theirs in zip(actual, expected, strict=True):
            assert_near(ours, theirs, TOLERANCE[torch.float32])

    def test_operators_describe_themselves_truly_to_the_compiler(self):
        from neurobench.kernels.scan import scan_forward
        from neurobench.neurons.stateful.kernel import bank_forward

        projected, parameters, initial = (x.to(self.device).requires_grad_() for x in bank_inputs((2, 19, 5), 4))
        reset, seed = torch.zeros(2, 19, dtype=torch.bool, device=self.device), torch.tensor(3, device=self.device)
        torch.library.opcheck(bank_forward.custom, (self.backend, projected, parameters, reset, 0.1, seed, initial))
        decay, update = (projected[:, :, part].detach().sigmoid().requires_grad_() for part in (0, 1))
        torch.library.opcheck(scan_forward.custom, (decay, update, initial, self.backend))
