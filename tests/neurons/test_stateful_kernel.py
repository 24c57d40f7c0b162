import math

import pytest
import torch
from helpers import assert_near
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import (
    DTYPES,
    TOLERANCE,
    Boundary,
    Compiled,
    OnBackends,
    draw,
    only_on,
    outputs_and_gradients,
)

import neurobench as nb
from neurobench import checks
from neurobench.kernels import use
from neurobench.neurons.stateful.kernel import bank_forward, neuron_bank

BANKS = ["selective", "stateful", "memoryless"]


def bank_inputs(shape, parts, dtype=torch.float32, seed=0):
    batch, time, neurons = shape
    projected, parameters, initial = draw(seed, (batch, time, parts, neurons), (3, neurons), (batch, neurons))
    parameters = torch.stack([(parameters[0] - 2).exp(), parameters[1].sigmoid(), parameters[2]])
    return [(1.5 * projected).to(dtype), parameters, initial]


class TestBank(OnBackends):
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("parts", [3, 4])
    def test_bank(self, shape, parts, dtype):
        reset = draw(2, shape[:2])[0] > 1.7
        hidden, last, *_ = self.agree(
            lambda *x: neuron_bank(*x, reset.to(x[0].device)), bank_inputs(shape, parts, dtype)
        )
        assert (hidden.dtype, last.dtype) == (dtype, torch.float32)

    def test_any_shape(self):
        @settings(max_examples=self.examples)
        @given(st.tuples(st.integers(1, 3), st.integers(2, 140), st.integers(2, 70)), st.integers(0, 999))
        def check(shape, seed):
            self.agree(neuron_bank, bank_inputs(shape, 3 + seed % 2, seed=seed))

        check()

    def test_strided_views(self):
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

    def test_the_operator_describes_itself_truly_to_the_compiler(self):
        projected, parameters, initial = (x.to(self.device).requires_grad_() for x in bank_inputs((2, 19, 5), 4))
        reset, seed = torch.zeros(2, 19, dtype=torch.bool, device=self.device), torch.tensor(3, device=self.device)
        torch.library.opcheck(bank_forward.custom, (self.backend, projected, parameters, reset, 0.1, seed, initial))

    @only_on("interpreter")
    def test_the_interpreters_own_scan_agrees(self, monkeypatch):
        self.agree(neuron_bank, inputs := bank_inputs((1, 40, 5), 4))
        monkeypatch.undo()
        self.agree(neuron_bank, inputs)

    @only_on("interpreter")
    def test_one_seed_gives_the_mask_of_the_rust_kernel(self):
        results = []
        for backend in ("triton", "rust"):
            torch.manual_seed(5)
            with use(backend):
                results.append(neuron_bank(*bank_inputs((2, 40, 50), 4), probability=0.3)[0])
        assert_near(*results, 1e-5)

    @only_on("interpreter")
    @pytest.mark.parametrize("name", BANKS)
    @pytest.mark.parametrize("contract", [checks.causal, checks.resets, checks.backends_agree, checks.checkpoints])
    def test_contract(self, name, contract):
        with use("triton"):
            contract(
                nb.Config.load("quick", checks.SMALL | {"model.bank": name, "model.n_layers": 1, "train.device": "cpu"})
            )

    @only_on("interpreter")
    def test_a_wrong_bank_forward_is_caught_on_first_use(self, monkeypatch):
        from neurobench.neurons.stateful import triton as module

        self.assert_caught_on_first_use(
            monkeypatch, module, "bank_forward", lambda: neuron_bank(*bank_inputs((1, 2, 5), 3))
        )

    @only_on("gpu")
    def test_offsets_past_32_bits(self):
        if torch.cuda.mem_get_info()[0] < 8e9:
            pytest.skip("needs 8 GB free")
        projected, parameters = (
            torch.zeros(33, 4096, 4, 4096, device="cuda", dtype=torch.bfloat16),
            torch.rand(3, 4096).cuda(),
        )
        projected[-1].normal_()
        assert_near(neuron_bank(projected, parameters)[1][-1:], neuron_bank(projected[-1:], parameters)[1], 1e-5)

    @only_on("gpu")
    @pytest.mark.parametrize("bank", BANKS)
    def test_every_contract(self, bank):
        assert len(nb.check_bank(bank, {"train.device": "cuda", "train.precision": "fp32"})) == len(checks.CONTRACTS)


class TestCompiled(Compiled):
    @pytest.mark.parametrize(("parts", "probability"), [(4, 0.1), (3, 0.0)])
    @pytest.mark.parametrize(("dtype", "shape"), Compiled.cases)
    def test_bank(self, dtype, shape, parts, probability, compiled):
        outputs_and_gradients(lambda *x: neuron_bank(*x, probability=probability), bank_inputs(shape, parts, dtype))
        if shape[1] > 1:
            assert all("ld.global.v4" in binary.asm["ptx"] for binary in compiled), "loads are 16 bytes wide"


class TestBoundary(Boundary):
    kernels = {"bank": (lambda x, p, s: neuron_bank(x, p.sigmoid(), s)[0], [(2, 5, 4, 6), (3, 6), (2, 6)])}
    refused = {"probability -0.1": lambda: neuron_bank(torch.ones(1, 2, 3, 4), torch.ones(3, 4), probability=-0.1)}


def test_the_thread_count_does_not_change_a_bit():
    inputs, threads, results = bank_inputs((1, 300, 700), 4), torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        torch.manual_seed(0)
        results.append(outputs_and_gradients(lambda *x: neuron_bank(*x, probability=0.1), inputs))
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)
