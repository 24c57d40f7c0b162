"""Backends refuse alike, and a derivative is right or refused."""

import copy
import importlib
import pkgutil

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, assert_near
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import Boundary, assert_derivatives_right_or_refused, draw, flat, gradient
from torch.func import functional_call

import neurobench as nb
from neurobench import checks
from neurobench.kernels import attend, dropout, summed_loss, use
from neurobench.kernels.backends import FirstOrder
from neurobench.kernels.fast_forms import FastForms
from neurobench.kernels.grouped import grouped
from neurobench.kernels.matmul import Linear, linear
from neurobench.kernels.norm import RMSNorm, rms_norm
from neurobench.kernels.rotary import rotated_parts
from neurobench.registry.names import attentions, banks

WAY_ON = r'nb\.kernels\.use\("reference"\)'


def windowed(query, key, value):
    return attend(query, key, value, torch.arange(query.shape[2]).clamp(max=7)[None], 8)


def rotated(qkv, angle):
    half = angle.detach()[..., : angle.shape[-1] // 2]
    angle = torch.cat([-half, half], -1)
    return torch.cat(rotated_parts(qkv, [1, 1, 1], (angle.cos(), angle.sin())), 2)


HEADS = [(2, 4, 40, 6), (2, 2, 40, 6), (2, 2, 40, 6)]
KERNELS = {  # a function, and the shapes of its arguments
    "attend": (lambda *x: attend(*x, None, 8), HEADS),
    "windowed": (windowed, HEADS),
    "loss": (lambda h, w: summed_loss(h, w, torch.tensor([0, 2, -100, 1])), [(4, 5), (3, 5)]),
    "norm": (lambda x, w: rms_norm(x, w, 1e-6), [(3, 5), (5,)]),
    "linear": (linear, [(1, 5), (3, 5)]),
    "rotation": (rotated, [(2, 5, 3, 4), (1, 5, 1, 4)]),
    "grouped": (lambda x, w: grouped(x, w, torch.tensor([0, 1, 3])), [(4, 5), (2, 3, 5)]),
}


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
}


class TestSharedKernels(Boundary):
    kernels, refused, constant_inputs = KERNELS, REFUSED, {"rotation"}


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


def test_derivatives_of_attention_on_one_tensor_thrice_are_right_or_refused():
    assert_derivatives_right_or_refused(lambda x: attend(x, x, x, None, 9).sin().sum(), draw(0, (1, 2, 9, 4)))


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
def test_derivatives_through_each_layer_are_right_or_refused(overrides):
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
        torch.func.grad(lambda x: rms_norm(x, x, 1e-6).sum())(torch.ones(3))


def test_batched_gradients_are_refused():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(nb.NeurobenchError, match=WAY_ON):
        torch.autograd.grad(rms_norm(x, x, 1e-6), x, torch.eye(3), is_grads_batched=True)


def test_every_hand_written_backward_pass_shares_the_rule():
    for module in pkgutil.iter_modules([ROOT / "neurobench" / "kernels"]):
        importlib.import_module(f"neurobench.kernels.{module.name}")
    others = [cls for cls in torch.autograd.Function.__subclasses__() if cls.__module__.startswith("neurobench.")]
    assert {cls.__name__ for cls in others} - {"drop_out"} == {FirstOrder.__name__, "_PlainForGraphs"}
