"""Speed, guarded without a clock: which kernels a step runs, and how much it keeps for backward."""

import pytest
import torch

import neurobench as nb
from neurobench.bench.steps import Side, learner_of
from neurobench.config.presets import PRESETS
from neurobench.kernels import matmul as products

ALWAYS = {"norm_forward", "norm_backward", "cross_entropy"}
SOFTMAX = {"rotate", "attention_forward", "attention_backward"}
BANK = {"bank_forward", "bank_backward"}
BIO = {
    "rotate",
    "synaptic_forward",
    "synaptic_backward",
    "activate",
    "latch_forward",
    "store_forward",
    "store_backward",
}
KERNELS = dict.fromkeys(PRESETS, ALWAYS | SOFTMAX | BANK) | {"memory": ALWAYS | BANK, "bio": ALWAYS | BIO}


def one_layer(preset):
    """The preset's widths and context, on little enough work for a test."""
    sizes = {"model.n_layers": 1, "model.vocab_size": 256, "train.batch_size": 1, "train.grad_accum": 1}
    return learner_of(Side(preset, (*sizes.items(), ("train.precision", "fp32"))), torch.device("cpu"))


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_runs_its_fused_kernels(preset, monkeypatch):
    ran = set()
    monkeypatch.setattr("neurobench.kernels.fast_forms.run_kernel", lambda call: (ran.add(call.func.__name__), call()))
    learner, inputs = one_layer(preset)
    learner.learn(inputs)
    assert not KERNELS[preset] - ran


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_keeps_no_more_for_backward_than_its_kernels_need(preset):
    (learner, inputs), kept = one_layer(preset), {}
    model, shape = learner.model, learner.model.shape

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        hidden = model.inner(inputs["ids"][0], keep_state=False).hidden
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    floats_per_token = sum(kept.values()) / 4 / hidden.shape[1]
    # Four projections, the output and a state now and then; for `bio`, one projection and the joined matrix.
    for_each_neuron, for_each_channel = {"bio": (3.1, 14), "memory": (5.25, 3)}.get(preset, (5.25, 10))
    budget = for_each_neuron * shape.d_hidden + for_each_channel * shape.d_model
    assert 0.9 * budget < floats_per_token <= budget


@pytest.mark.skipif(not products._ONEDNN, reason="this processor has no AVX-512")
def test_large_float32_products_go_to_onednn_and_the_reference_never_does():
    layer, x = products.Linear(256, 256), torch.ones(64, 256)
    assert "_Linear" in layer(x).grad_fn.name()
    with nb.kernels.use("reference"):
        assert "_Linear" not in layer(x).grad_fn.name()
