"""Decoding from a tape, against one pass over the whole text."""

from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_near
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench.checks import SMALL, perturbed_model
from neurobench.kernels.matmul import linear
from neurobench.model.sampling import Decoder, Sampling, sample
from neurobench.registry.names import attentions, banks

IDS = torch.randint(50, (90,), generator=torch.Generator().manual_seed(0)).tolist()
OPTIONS = [
    *({"model.bank": name} for name in sorted(banks.built_in)),
    *({"model.attention": name} for name in attentions),
    {"model.reversible": True, "model.n_kv_heads": 1},
    {"model.attention": "synaptic", "model.bank": "hebbian", "synapse.neuromod_enabled": True},
    {"model.window": 1},
]


def model_with(options):
    return perturbed_model(nb.Config.load("quick", SMALL | {"train.device": "cpu", "model.window": 75} | options))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_replay_gives_the_logits_of_a_whole_pass(options, monkeypatch):
    """The cache is padded, doubled and then full on the way, and a longer piece comes between single tokens."""
    model, ends = model_with(options), [*range(3, 20), *range(55, 91)]
    expected, decoder, passes, inner = model(torch.tensor([IDS]))[0][0], Decoder(model), [], model.inner
    monkeypatch.setattr("neurobench.model.sampling.FIRST_CACHE", 64)
    monkeypatch.setattr(model, "inner", lambda *arguments: passes.append(1) or inner(*arguments))
    for start, end in zip([0, *ends], ends, strict=False):
        assert_near(decoder.feed(IDS[start:end]), expected[end - 1], 1e-4, f"after {end} tokens")
    assert len(passes) <= 10 or model.shape.bank == "moe"  # which reads its routes on the host


def test_hooks_and_inference_mode_decode_the_same_without_a_tape():
    model, sampling, calls = model_with({}), Sampling(max_tokens=9, seed=0), []
    expected = list(sample(model, [1], sampling))
    with torch.inference_mode():
        assert list(sample(model, [1], sampling)) == expected
    model.final_norm.register_forward_hook(lambda *_: calls.append(1))
    assert list(sample(model, [1], sampling)) == expected and len(calls) == 9


@given(st.integers(1, 300), st.integers(1, 700), st.integers(1, 3), st.booleans())
def test_one_row_times_a_matrix(inputs, outputs, threads, strided):
    x, weight = torch.randn(1, inputs, 1 + strided)[..., 0], torch.randn(outputs, inputs + strided)[:, :inputs]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.no_grad():
            torch.testing.assert_close(
                linear(x, weight).double(), F.linear(x.double(), weight.double()), atol=1e-4, rtol=0
            )
    finally:
        torch.set_num_threads(before)


def test_a_tap_that_comes_in_mid_stream_is_heard():
    model, seen = model_with({}), []
    expected, stream = (sample(model, [1], Sampling(max_tokens=12, seed=0)) for _ in range(2))
    drawn = list(islice(stream, 7))
    with nb.tap(model, seen.append, names=["state"], layers=[0]):
        drawn += islice(stream, 2)
    assert [*drawn, *stream] == list(expected) and len(seen) == 2
