"""The Triton kernels without a GPU. The interpreter is chosen at import, so each class needs a process of its own."""

import numpy as np
import pytest
import torch
import triton
from helpers import assert_near
from kernel_cases import DTYPES, KernelCases, bank_inputs, expert_inputs, outputs_and_gradients, through_experts
from synapse_cases import EVERYTHING, OPTIONS, SynapseCases, release_case
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

import neurobench as nb
from neurobench import checks
from neurobench.kernels import neuron_bank, scan, use
from neurobench.kernels.triton import first_use
from neurobench.kernels.triton import primitives as tiles
from neurobench.kernels.triton import scan as recurrence
from neurobench.neurons.stateful import triton as bank
from neurobench.synapses.hebbian.latch import Latch, consolidation_gain


def scan_as_a_tree(self, tensors):
    """The interpreter combines one element at a time. This is far faster, and regroups as a GPU does."""
    values, distance = [tensor.handle.data.copy() for tensor in tensors], 1
    while distance < len(values[0]):
        earlier = [self.to_tensor(np.roll(value, distance, 0), tensors[0].dtype) for value in values]
        later = [self.to_tensor(value, tensors[0].dtype) for value in values]
        for value, combined in zip(values, self.combine_fn.fn(*earlier, *later), strict=True):
            value[distance:] = combined.handle.data[distance:]
        distance *= 2
    return [self.to_tensor(value, tensors[0].dtype) for value in values]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on lanes that a `where` discards
class TestInterpreted(KernelCases, SynapseCases):
    backend, examples, usual, long = "triton", 8, (1, 1, 10), 12

    @pytest.fixture(autouse=True)
    def tree(self, monkeypatch):
        monkeypatch.setattr("triton.runtime.interpreter.ScanOps.generic_scan", scan_as_a_tree)

    @pytest.fixture(autouse=True)
    def bfloat16_as_on_a_chip(self, monkeypatch):
        """The interpreter would truncate to bfloat16, and its `dot` would multiply the bit patterns as integers."""
        dot, cast, types = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl, triton.language

        def widened(builder, left, right, *rest):
            return dot(builder, cast(builder, left, types.float32), cast(builder, right, types.float32), *rest)

        def rounded(builder, value, to):
            if (value.dtype.scalar, to.scalar) != (types.float32, types.bfloat16):
                return cast(builder, value, to)
            return TensorHandle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), types.bfloat16)

        monkeypatch.setattr(InterpreterBuilder, "create_dot", widened)
        monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounded)

    def test_the_interpreters_own_scan_agrees(self, monkeypatch):
        self.agree(neuron_bank, inputs := bank_inputs((1, 40, 5), 4))
        monkeypatch.undo()
        self.agree(neuron_bank, inputs)

    def test_the_shapes_above_reach_one_segment_and_several(self):
        assert [tiles.plan(*shape, 4).segments for shape in [(2, 33, 530), (1, 129, 37), (1, 8192, 4)]] == [1, 2, 32]

    def test_one_seed_gives_the_mask_of_the_rust_kernel(self):
        results = []
        for backend in ("triton", "rust"):
            torch.manual_seed(5)
            with use(backend):
                results.append(neuron_bank(*bank_inputs((2, 40, 50), 4), probability=0.3)[0])
        assert_near(*results, 1e-5)

    @pytest.mark.parametrize("name", ["selective", "stateful", "memoryless"])
    @pytest.mark.parametrize("contract", [checks.causal, checks.resets, checks.backends_agree, checks.checkpoints])
    def test_contract(self, name, contract):
        with use("triton"):
            contract(
                nb.Config.load("quick", checks.SMALL | {"model.bank": name, "model.n_layers": 1, "train.device": "cpu"})
            )

    @pytest.mark.parametrize(
        ("module", "launcher", "call"),
        [
            (recurrence, "scan_backward", lambda x: scan(x[0], x[0])),
            (bank, "bank_forward", lambda x: neuron_bank(x, x[0, 0])),
        ],
    )
    def test_a_wrong_kernel_is_caught_on_first_use(self, monkeypatch, module, launcher, call):
        right = getattr(module, launcher)
        monkeypatch.setattr(module, launcher, lambda *arguments: (right(*arguments), arguments[-1].mul_(1.01)))
        first_use._run.cache_clear()
        with use("triton"), torch.inference_mode(), pytest.raises(nb.NeurobenchError, match="is wrong on cpu, by 0.01"):
            call(torch.rand(1, 2, 3, 5))


class TestCompiled:
    """Compiles whatever the launchers launch, specialised on its arguments as a real launch would be."""

    @pytest.fixture(params=[89, 90], autouse=True)
    def compiled(self, request, monkeypatch):
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        names = {
            torch.float32: "fp32",
            torch.bfloat16: "bf16",
            torch.float16: "fp16",
            torch.int32: "i32",
            torch.int64: "i64",
            torch.bool: "u1",
        }
        binaries = []

        def compile_only(kernel, *arguments, grid, warmup, **constants):
            options = {name: constants.pop(name) for name in ("num_warps", "enable_fp_fusion") if name in constants}
            signature, attributes = dict.fromkeys(kernel.arg_names, "constexpr"), {}
            for index, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
                is_tensor = isinstance(value, torch.Tensor)
                if not is_tensor and value in (None, 1):
                    constants[name] = value
                    continue
                signature[name] = f"*{names[value.dtype]}" if is_tensor else "i32"
                if is_tensor or value % 16 == 0:
                    attributes[index,] = [["tt.divisibility", 16]]
            source = ASTSource(kernel, signature, constants, attributes)
            binaries.append(triton.compile(source, target=GPUTarget("cuda", request.param, 32), options=options))

        monkeypatch.setattr(triton.JITFunction, "run", compile_only)
        monkeypatch.setattr(first_use, "_run", lambda *_: None)
        monkeypatch.setattr("neurobench.kernels.backends._INTERPRETED", True)
        with use("triton"):
            yield binaries
        assert binaries and all(binary.asm["cubin"] for binary in binaries)

    CASES = [*((dtype, (1, 256, 64)) for dtype in DTYPES), (torch.float32, (1, 1, 1))]

    @pytest.mark.parametrize(("dtype", "shape"), CASES)
    def test_experts(self, dtype, shape, compiled):
        outputs_and_gradients(through_experts, expert_inputs(shape, dtype))
        assert len(compiled) == 3

    @pytest.mark.parametrize(("dtype", "shape"), CASES)
    def test_scan(self, dtype, shape, compiled):
        outputs_and_gradients(scan, [torch.ones(shape, dtype=dtype)] * 2)
        assert len(compiled) == (4 if shape[1] > 1 else 2)

    @pytest.mark.parametrize(
        ("options", "time"), [(OPTIONS[0], 1), (OPTIONS[2] | EVERYTHING, 32), (OPTIONS[3], 9)], ids=str
    )
    def test_release(self, options, time, compiled):
        outputs_and_gradients(*release_case(options, (1, 1, time), window=32, dropout=0.1 * (time > 9)))
        assert len(compiled) == 3

    @pytest.mark.parametrize(("dtype", "bistable"), [(torch.float32, True), (torch.bfloat16, False)])
    def test_latch(self, dtype, bistable, compiled):
        consolidation_gain(
            Latch(bistable=bistable), torch.ones(1, 9, 64, dtype=dtype), torch.ones(1, 9), watched=bistable
        )
        assert len(compiled) == 1

    @pytest.mark.parametrize(("parts", "probability"), [(4, 0.1), (3, 0.0)])
    @pytest.mark.parametrize(("dtype", "shape"), CASES)
    def test_bank(self, dtype, shape, parts, probability, compiled):
        outputs_and_gradients(lambda *x: neuron_bank(*x, probability=probability), bank_inputs(shape, parts, dtype))
        if shape[1] > 1:
            assert all("ld.global.v4" in binary.asm["ptx"] for binary in compiled), "loads are 16 bytes wide"
