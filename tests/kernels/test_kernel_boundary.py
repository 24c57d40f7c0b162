"""Backends refuse alike, and a derivative is right or refused."""

import copy
import importlib
import pkgutil

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, assert_near
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import draw, outputs_and_gradients
from torch.autograd import forward_ad
from torch.func import functional_call

import neurobench as nb
from neurobench import checks
from neurobench.kernels import attend, dropout, neuron_bank, scan, summed_loss, use
from neurobench.kernels.backends import FirstOrder
from neurobench.kernels.fast_forms import FastForms
from neurobench.kernels.grouped import grouped
from neurobench.kernels.matmul import Linear, linear
from neurobench.kernels.norm import RMSNorm, rms_norm
from neurobench.kernels.rotary import rotated_parts
from neurobench.neurons.feedforward import activate
from neurobench.registry.names import attentions, banks
from neurobench.synapses.hebbian.store import read_and_write

WAY_ON = r'nb\.kernels\.use\("reference"\)'


def windowed(query, key, value):
    return attend(query, key, value, torch.arange(query.shape[2]).clamp(max=7)[None], 8)


def rotated(qkv, angle):
    half = angle.detach()[..., : angle.shape[-1] // 2]
    angle = torch.cat([-half, half], -1)
    return torch.cat(rotated_parts(qkv, [1, 1, 1], (angle.cos(), angle.sin())), 2)


HEADS = [(2, 4, 40, 6), (2, 2, 40, 6), (2, 2, 40, 6)]
KERNELS = {  # a function, and the shapes of its arguments
    "scan": (lambda a, u, s: scan(a.tanh(), u, s), [(2, 5, 3), (2, 5, 3), (2, 3)]),
    "bank": (lambda x, p, s: neuron_bank(x, p.sigmoid(), s)[0], [(2, 5, 4, 6), (3, 6), (2, 6)]),
    "attend": (lambda *x: attend(*x, None, 8), HEADS),
    "windowed": (windowed, HEADS),
    "loss": (lambda h, w: summed_loss(h, w, torch.tensor([0, 2, -100, 1])), [(4, 5), (3, 5)]),
    "norm": (lambda x, w: rms_norm(x, w, 1e-6), [(3, 5), (5,)]),
    "linear": (linear, [(1, 5), (3, 5)]),
    "swiglu": (lambda x: activate(x, 2), [(3, 8)]),
    "rotation": (rotated, [(2, 5, 3, 4), (1, 5, 1, 4)]),
    "store": (lambda *x: read_and_write(*x, x[0].new_tensor(-0.1))[0], [(2, 5, 3), (2, 5, 3), (2, 5, 4)]),
    "grouped": (lambda x, w: grouped(x, w, torch.tensor([0, 1, 3])), [(4, 5), (2, 3, 5)]),
}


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


@pytest.mark.parametrize("name", KERNELS)
@settings(max_examples=150)
@given(data=st.data(), gradients=st.booleans())
def test_backends_refuse_or_compute_alike_at_any_shape(name, data, gradients):
    function, shapes = KERNELS[name]
    old, new = data.draw(st.sampled_from([size for shape in shapes for size in shape])), data.draw(st.integers(0, 9))
    changed = data.draw(st.sets(st.integers(0, len(shapes) - 1), min_size=1))
    rank = data.draw(st.sampled_from([lambda s: s] * 4 + [lambda s: s[1:], lambda s: [1, *s]]))
    shapes = [
        rank([new if n == old else n for n in shape]) if i in changed else shape for i, shape in enumerate(shapes)
    ]
    assert_alike(function, draw(0, *shapes), gradients)


LAYOUTS = [
    lambda x: x,
    lambda x: torch.stack([x, x], -1)[..., 0],
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x: x[:1].expand_as(x),
    lambda x: x[..., :1].expand_as(x),
]


@pytest.mark.parametrize("name", KERNELS)
@given(layouts=st.lists(st.sampled_from(LAYOUTS), min_size=3, max_size=3), gradients=st.booleans())
def test_backends_compute_alike_at_any_strides(name, layouts, gradients):
    function, shapes = KERNELS[name]
    inputs = [layout(tensor) for layout, tensor in zip(layouts, draw(0, *shapes), strict=False)]
    assert isinstance(outcome("auto", function, inputs, gradients), list)
    assert_alike(function, inputs, gradients)


@pytest.mark.parametrize("name", KERNELS)
@given(data=st.data(), gradients=st.booleans())
def test_backends_refuse_alike_with_any_types(name, data, gradients):
    function, shapes = KERNELS[name]
    types = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int64])
    inputs = [tensor.to(data.draw(types)) for tensor in draw(0, *shapes)]
    expected, actual = (outcome(backend, function, inputs, gradients) for backend in ("reference", "auto"))
    assert actual is expected if isinstance(expected, type) else isinstance(actual, list)


def heads(count, time=40):
    return torch.ones(1, count, time, 4, requires_grad=True)


def loss_of(*targets):
    return summed_loss(torch.ones(2, 4, requires_grad=True), torch.ones(5, 4), torch.tensor(targets))


REFUSED = {
    "must divide": lambda: attend(heads(3), heads(2), heads(2), None, 40),
    "cannot be more": lambda: attend(heads(1), heads(1, 33), heads(1, 33), None, 40),
    "reach holds 8": lambda: attend(heads(1), heads(1), heads(1), torch.arange(40)[None], 8),
    "reach holds -1": lambda: attend(heads(1), heads(1), heads(1), torch.arange(40)[None] - 1, 40),
    "window must be": lambda: attend(heads(1), heads(1), heads(1), None, 0),
    "targets holds -1": lambda: loss_of(0, -1),
    "targets holds 5": lambda: loss_of(5, 0),
    "one target": lambda: loss_of(0, 1, 2),
    "of type int": lambda: loss_of(0.5, 1.0),
    "width=16": lambda: RMSNorm(16)(torch.ones(2, 32)),
    "inputs=8": lambda: torch.no_grad()(Linear(8, 2))(torch.ones(1, 5)),
    "probability 1.5": lambda: dropout(torch.ones(3), 1.5),
    "probability 1$": lambda: attend(heads(1), heads(1), heads(1), None, 40, 1),
    "probability -0.1": lambda: neuron_bank(torch.ones(1, 2, 3, 4), torch.ones(3, 4), probability=-0.1),
    "probability nan": lambda: activate(torch.ones(2, 4), 2, torch.nan),
    "parts 4": lambda: activate(torch.ones(2, 4), 4),
    "one device": lambda: scan(torch.ones(3), torch.ones(1, 2, 3, device="meta")),
}


@pytest.mark.parametrize("backend", ["reference", "rust"])
@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_its_cause(message, backend):
    with use(backend), pytest.raises(nb.NeurobenchError, match=message):
        REFUSED[message]()


@pytest.mark.parametrize("backend", ["reference", "rust"])
@given(st.integers(1, 150), st.integers(0, 20), st.sampled_from([1, 8, 500, 2**40]))
def test_with_no_reach_a_query_sees_every_key_up_to_its_own(backend, time, cached, window):
    query, key, value = draw(time, *[(1, 2, cached + time, 4)] * 3)
    expected = F.scaled_dot_product_attention(query, key, value, is_causal=True)[:, :, cached:]
    with use(backend):
        assert_near(attend(query[:, :, cached:], key, value, None, window), expected, 2e-5)


def test_a_panic_in_rust_is_an_ordinary_error():
    with pytest.raises(nb.NeurobenchError, match="cross_entropy cannot take"):
        FastForms(cross_entropy=[])["rust"].cross_entropy(torch.tensor([9]), torch.ones(1, 3), torch.ones(1))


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


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "rotation"] + ["one tensor thrice"])
def test_derivatives_of_each_kernel_are_right_or_refused(name):
    function, shapes = KERNELS.get(name, (lambda x: attend(x, x, x, None, 9), [(1, 2, 9, 4)]))
    assert_derivatives_right_or_refused(lambda *x: function(*x).sin().sum(), draw(0, *shapes))


def loss_of_weights(overrides):
    model = checks.perturbed_model(nb.Config.load("quick", checks.SMALL | {"model.n_layers": 1} | overrides))
    ids, (names, weights) = torch.arange(34)[None], zip(*model.named_parameters(), strict=True)
    models = {torch.float32: model, torch.float64: copy.deepcopy(model).double()}

    def loss(*weights):
        return functional_call(models[weights[0].dtype], dict(zip(names, weights, strict=True)), (ids, ids.flip(1)))[1]

    return loss, [weight.detach().clone() for weight in weights]


@pytest.mark.parametrize(
    "overrides",
    [{"model.bank": bank} for bank in banks] + [{"model.attention": attention} for attention in attentions],
    ids=str,
)
def test_derivatives_through_each_member_are_right_or_refused(overrides):
    # The latch of `hebbian` carries no gradient by design, so there the gradient is not the loss's slope.
    assert_derivatives_right_or_refused(*loss_of_weights(overrides), overrides != {"model.bank": "hebbian"})


@pytest.mark.parametrize("saving", ["model.reversible", "model.gradient_checkpointing"])
def test_transforms_work_on_models_that_recompute_activations(saving):
    loss, weights = loss_of_weights({saving: True})
    weights = [1.5 * weight for weight in weights]  # not the model's own, which a second pass would meet
    assert_near(flat(torch.func.grad(loss, tuple(range(len(weights))))(*weights)), gradient(loss, weights), 1e-4)


def test_rebuilt_activations_refuse_a_second_derivative_on_every_backend():
    model = checks.perturbed_model(nb.Config.load("quick", checks.SMALL | {"model.reversible": True}))
    with use("reference"), pytest.raises(nb.NeurobenchError, match="model.rebuild_activations=false"):
        torch.autograd.grad(model(torch.arange(9)[None])[0].sum(), model.embedding.weight, create_graph=True)


def test_dropout_has_its_second_derivative():
    x = torch.ones(50, requires_grad=True)
    (first,) = torch.autograd.grad((y := dropout(x, 0.5)).square().sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], 2 * y.square())


def test_a_named_backend_refuses_a_transform():
    with use("rust"), pytest.raises(nb.NeurobenchError, match=WAY_ON):
        torch.func.grad(lambda x: activate(x, 1).sum())(torch.ones(3))


def test_batched_gradients_are_refused():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(nb.NeurobenchError, match=WAY_ON):
        torch.autograd.grad(activate(x, 1), x, torch.eye(3), is_grads_batched=True)


def test_every_hand_written_backward_pass_shares_the_rule():
    for module in pkgutil.iter_modules([ROOT / "neurobench" / "kernels"]):
        importlib.import_module(f"neurobench.kernels.{module.name}")
    others = [cls for cls in torch.autograd.Function.__subclasses__() if cls.__module__.startswith("neurobench.")]
    assert {cls.__name__ for cls in others} - {"drop_out"} == {FirstOrder.__name__, "_PlainForGraphs"}
