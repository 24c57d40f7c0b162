"""Outputs and gradients of the published Squishy Neuron program, on its own random weights."""

import pytest
import torch
from helpers import assert_near, reference_file
from safetensors.torch import load_file

import neurobench as nb

SHAPE = {"d_model": 24, "n_heads": 2, "n_layers": 2, "d_hidden": 96, "vocab_size": 50, "context": 77}
THEIRS = {
    "attention.qkv.weight": ["qkv"],
    "attention.output.weight": ["attention_out"],
    "bank.project.weight": ["W_main", "W_gate", "W_mod", "W_delta", "W1", "W3"],
    "bank.output.weight": ["W_out"],
    "bank.log_rate": ["A_log"],
    "bank.delta_bias": ["b_delta"],
}


def theirs(golden, kind, name):
    block = name[: len("blocks.0.")] if name.startswith("blocks.") else ""
    local = name.removeprefix(block)
    keys = [
        f"{kind}.{block}{part}" for part in THEIRS.get(local, [local.removeprefix("bank.").removesuffix(".weight")])
    ]
    return [golden.pop(key) for key in keys if key in golden]


@pytest.mark.parametrize("backend", ["reference", "rust"])
@pytest.mark.parametrize("bank", ["selective", "stateful", "gated", "swiglu"])
def test_logits_loss_state_and_gradients_match(bank, backend):
    golden = load_file(reference_file(f"golden/{bank}.safetensors"))
    model = nb.build_model(nb.Config.load("quick", {"model": SHAPE | {"bank": bank}}))
    model.load_state_dict({name: torch.cat(theirs(golden, "weight", name)) for name in model.state_dict()})
    with nb.kernels.use(backend):
        logits, loss, state = model(golden.pop("ids"), golden.pop("targets"))
        loss.backward()
    assert_near(logits, golden.pop("logits"), 1e-4)
    assert_near(loss, golden.pop("loss"), 1e-4)
    for name, parameter in model.named_parameters():
        parts = theirs(golden, "grad", name)
        for ours, part in zip(parameter.grad.chunk(len(parts)), parts, strict=True):
            assert_near(ours, part, 1e-4, name)
    for layer in range(2):
        if f"state.{layer}" in golden:
            assert_near(state[f"blocks.{layer}.bank.state"], golden.pop(f"state.{layer}"), 1e-4)
    assert not golden, "every tensor of the file was used"
