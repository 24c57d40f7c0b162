"""What every fused kernel must do, as base classes for a mechanism's own `tests/<folder>/test_<name>_kernel.py`.

Triton's interpreter and `make gpu-check` find those files by that name, so nothing here lists a kernel.
"""

import os
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_near
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import neurobench as nb
from neurobench.kernels import use
from neurobench.kernels.triton import first_use

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 5e-3, torch.float16: 1e-3}  # a few roundings of each type
DTYPES = list(TOLERANCE)
SIZES, TYPES = st.integers(2, 75), st.sampled_from(DTYPES)
# Triton picks its interpreter at import, so `test_kernels_triton.py` runs those cases in a process of their own.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PLACES = ["interpreter"] if INTERPRETED else ["rust", "gpu"] if torch.cuda.is_available() else ["rust"]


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


def agree(function, inputs, backend="rust", device="cpu"):
    """The outputs and gradients on `backend`, which must be those of the float64 reference."""
    with use("reference"):
        expected = outputs_and_gradients(function, [tensor.double() for tensor in inputs])
    with use(backend):
        actual = outputs_and_gradients(function, [tensor.to(device) for tensor in inputs])
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_near(ours, theirs, TOLERANCE[ours.dtype], f"tensor {index}")
    return actual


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


def interpret_as_a_chip(monkeypatch):
    """The interpreter would truncate to bfloat16, and its `dot` would multiply the bit patterns as integers."""
    import triton.language as types
    from triton.runtime.interpreter import InterpreterBuilder, ScanOps, TensorHandle

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def widened(builder, left, right, *rest):
        return dot(builder, cast(builder, left, types.float32), cast(builder, right, types.float32), *rest)

    def rounded(builder, value, to):
        if (value.dtype.scalar, to.scalar) != (types.float32, types.bfloat16):
            return cast(builder, value, to)
        return TensorHandle(torch.tensor(value.data).bfloat16().view(torch.uint16).numpy(), types.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", widened)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounded)
    monkeypatch.setattr(ScanOps, "generic_scan", scan_as_a_tree)


class OnBackends:
    """Each test runs on Rust, in Triton's interpreter and on a GPU, or on the `places` that it is marked with.

    A test that takes `shape` runs for several (batch, time, channels). `examples` is a budget for hypothesis.
    """

    pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning")] if INTERPRETED else []  # on discarded lanes
    shapes = [(1, 1, 1), (2, 63, 17), (3, 65, 16), (1, 129, 37), (2, 33, 530)]
    gpu_shapes = [(3, 65, 17), (2, 129, 530), (40, 40, 512)]  # each new pattern of sizes is another compilation

    def __init_subclass__(cls):
        assert cls.__module__.endswith("_kernel"), "name this file test_<name>_kernel.py, or Triton's runs miss it"

    def pytest_generate_tests(self, metafunc):
        places = [place for place in PLACES if place in getattr(metafunc.function, "places", PLACES)]
        if "shape" not in metafunc.fixturenames:
            return metafunc.parametrize("place", places, indirect=True, ids="on_{}".format)
        cases = [(place, shape) for place in places for shape in (self.gpu_shapes if place == "gpu" else self.shapes)]
        ids = [f"on_{place}-{shape}" for place, shape in cases]
        return metafunc.parametrize(("place", "shape"), cases, indirect=["place"], ids=ids)

    @pytest.fixture(autouse=True)
    def place(self, request, monkeypatch):
        self.backend = "rust" if request.param == "rust" else "triton"
        self.device = "cuda" if request.param == "gpu" else "cpu"
        self.examples = {"rust": 40, "interpreter": 8, "gpu": 4}[request.param]
        if INTERPRETED:
            interpret_as_a_chip(monkeypatch)
        return request.param

    def run(self, function, inputs):
        with use(self.backend):
            return outputs_and_gradients(function, [tensor.to(self.device) for tensor in inputs])

    def agree(self, function, inputs):
        return agree(function, inputs, self.backend, self.device)

    def assert_caught_on_first_use(self, monkeypatch, module, launcher, call):
        """Makes the last output of the Triton `module`'s `launcher` wrong by 1%, which `call()` must find."""
        right = getattr(module, launcher)
        monkeypatch.setattr(module, launcher, lambda *arguments: (right(*arguments), arguments[-1].mul_(1.01)))
        first_use._run.cache_clear()
        with use("triton"), torch.inference_mode(), pytest.raises(nb.NeurobenchError, match="is wrong on cpu, by 0.01"):
            call()


def only_on(*places):
    """Marks a test of `OnBackends` as one for some of "rust", "interpreter" and "gpu"."""

    def mark(test):
        test.places = places
        test.__test__ = any(place in PLACES for place in places)
        return test

    return mark


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
class Compiled:
    """Each launch is compiled for an RTX 4090 and an H100, and not run. `compiled` lists the binaries."""

    cases = [*((dtype, (1, 256, 64)) for dtype in DTYPES), (torch.float32, (1, 1, 1))]

    @pytest.fixture(params=[89, 90], autouse=True)
    def compiled(self, request, monkeypatch):
        from triton import JITFunction
        from triton.backends.compiler import GPUTarget

        chip = SimpleNamespace(
            get_current_device=lambda: f"sm_{request.param}",
            get_current_stream=lambda device: None,
            get_current_target=lambda: GPUTarget("cuda", request.param, 32),
        )
        binaries, run = [], JITFunction.run

        def compile_only(kernel, *arguments, warmup, **options):
            binaries.append(run(kernel, *arguments, warmup=True, **options))

        monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=chip))
        monkeypatch.setattr(JITFunction, "run", compile_only)
        monkeypatch.setattr(first_use, "_run", lambda *_: None)
        monkeypatch.setattr("neurobench.kernels.backends._INTERPRETED", True)
        with use("triton"):
            yield binaries
        assert binaries and all(binary.asm["cubin"] for binary in binaries)


def outcome(backend, function, inputs, gradients):
    with use(backend), torch.set_grad_enabled(gradients):
        try:
            return outputs_and_gradients(function, inputs) if gradients else [function(*inputs)]
        except Exception as error:
            assert "Rust kernel" not in str(error), "the boundary let a panic happen"
            return type(error)


def assert_alike(function, inputs, gradients, tolerance=1e-4):
    expected, actual = (outcome(backend, function, inputs, gradients) for backend in ("reference", "auto"))
    if isinstance(expected, type) or isinstance(actual, type):
        assert actual is expected
    else:
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def curvature(function, inputs):
    """A Hessian-vector product of a scalar function, in the way that hides a missing path."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    first = torch.autograd.grad(function(*inputs), inputs, create_graph=True, materialize_grads=True)
    along = sum((grad * direction).sum() for grad, direction in zip(first, directions(inputs), strict=True))
    return flat(torch.autograd.grad(along, inputs, materialize_grads=True))


def directions(inputs):
    return tuple(d.to(x) for d, x in zip(draw(5, *(x.shape for x in inputs)), inputs, strict=True))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def gradient(function, inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return flat(torch.autograd.grad(function(*inputs), inputs, materialize_grads=True))


def assert_derivatives_right_or_refused(function, inputs, finite_differences=True):
    slope = gradient(function, inputs)
    along, every = slope @ flat(directions(inputs)), tuple(range(len(inputs)))
    with use("reference"):
        expected = curvature(function, inputs)
    if finite_differences:
        moved = [[x.double() + e * d for x, d in zip(inputs, directions(inputs), strict=True)] for e in (1e-7, -1e-7)]
        assert_near(expected, (gradient(function, moved[0]) - gradient(function, moved[1])) / 2e-7, 1e-3)
    try:
        assert_near(curvature(function, inputs), expected, 1e-3)
    except nb.NeurobenchError as error:
        assert 'nb.kernels.use("reference")' in str(error)
    first, second = torch.func.jvp(torch.func.grad(function, every), tuple(inputs), directions(inputs))
    assert_near(flat(first), slope, 1e-3)
    assert_near(flat(second), expected, 1e-3)
    with torch.no_grad(), forward_ad.dual_level():
        duals = map(forward_ad.make_dual, inputs, directions(inputs))
        assert_near(forward_ad.unpack_dual(function(*duals)).tangent, along, 1e-3)
    with torch.no_grad():
        assert_near(torch.vmap(function)(*(torch.stack([x, x]) for x in inputs))[1], function(*inputs), 1e-4)


LAYOUTS = [
    lambda x: x,
    lambda x: torch.stack([x, x], -1)[..., 0],
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x: x[:1].expand_as(x),
    lambda x: x[..., :1].expand_as(x),
]


class Boundary:
    """Backends refuse alike, and a derivative is right or refused."""

    kernels = {}  # a name: a function of one to three tensors that gives one, and their shapes
    refused = {}  # a pattern of the message: a call that every backend refuses
    constant_inputs = ()  # kernels with an input that takes no gradient

    def pytest_generate_tests(self, metafunc):
        cases = {"name": self.kernels, "message": self.refused, "smooth": self.kernels.keys() - self.constant_inputs}
        for argument in cases.keys() & metafunc.fixturenames:
            metafunc.parametrize(argument, sorted(cases[argument]))

    @settings(max_examples=150)
    @given(data=st.data(), gradients=st.booleans())
    def test_backends_refuse_or_compute_alike_at_any_shape(self, name, data, gradients):
        function, shapes = self.kernels[name]
        old, new = (
            data.draw(st.sampled_from([size for shape in shapes for size in shape])),
            data.draw(st.integers(0, 9)),
        )
        changed = data.draw(st.sets(st.integers(0, len(shapes) - 1), min_size=1))
        rank = data.draw(st.sampled_from([lambda s: s] * 4 + [lambda s: s[1:], lambda s: [1, *s]]))
        shapes = [
            rank([new if n == old else n for n in shape]) if i in changed else shape for i, shape in enumerate(shapes)
        ]
        assert_alike(function, draw(0, *shapes), gradients)

    @given(layouts=st.lists(st.sampled_from(LAYOUTS), min_size=3, max_size=3), gradients=st.booleans())
    def test_backends_compute_alike_at_any_strides(self, name, layouts, gradients):
        function, shapes = self.kernels[name]
        inputs = [layout(tensor) for layout, tensor in zip(layouts, draw(0, *shapes), strict=False)]
        assert isinstance(outcome("auto", function, inputs, gradients), list)
        assert_alike(function, inputs, gradients)

    @given(data=st.data(), gradients=st.booleans())
    def test_backends_refuse_alike_with_any_types(self, name, data, gradients):
        function, shapes = self.kernels[name]
        types = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int64])
        inputs = [tensor.to(data.draw(types)) for tensor in draw(0, *shapes)]
        expected, actual = (outcome(backend, function, inputs, gradients) for backend in ("reference", "auto"))
        assert actual is expected if isinstance(expected, type) else isinstance(actual, list)

    @pytest.mark.parametrize("backend", ["reference", "rust"])
    def test_a_refusal_names_its_cause(self, message, backend):
        with use(backend), pytest.raises(nb.NeurobenchError, match=message):
            self.refused[message]()

    def test_derivatives_are_right_or_refused(self, smooth):
        function, shapes = self.kernels[smooth]
        assert_derivatives_right_or_refused(lambda *x: function(*x).sin().sum(), draw(0, *shapes))
