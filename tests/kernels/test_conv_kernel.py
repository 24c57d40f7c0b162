import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import SIZES, Boundary, agree, draw

import neurobench as nb
from neurobench import checks
from neurobench.kernels.conv import causal_conv
from neurobench.model.language_model import positions
from neurobench.model.sampling import Decoder


@given(st.integers(1, 4), st.integers(1, 150), SIZES, st.integers(2, 9), st.integers(0, 12), st.booleans())
def test_any_shape_with_earlier_tokens_and_resets(batch, time, channels, taps, start, resets):
    x, weight, earlier, noise = draw(
        time, (batch, time, channels), (taps, channels), (batch, taps - 1, channels), (batch, time)
    )
    position = positions(noise, torch.tensor([start]), noise > 1 if resets else None)
    agree(lambda x, weight: causal_conv(x, weight, earlier.to(x), position), [x, weight])


def test_it_is_torchs_depthwise_convolution_plus_the_input():
    x, weight = draw(0, (3, 200, 70), (4, 70))
    expected = x + F.conv1d(F.pad(x.mT, (3, 0)), weight.flip(0).T[:, None], groups=70).mT
    torch.testing.assert_close(
        causal_conv(x, weight, torch.full((3, 3, 70), torch.nan), torch.arange(200)[None]), expected
    )


class TestBoundary(Boundary):
    kernels = {
        "conv": (lambda x, w: causal_conv(x, w, torch.ones(2, 2, 6), torch.arange(1, 6)[None]), [(2, 5, 6), (3, 6)])
    }
    refused = {
        "one token fewer": lambda: causal_conv(
            torch.ones(1, 2, 3), torch.ones(4, 3), torch.ones(1, 1, 3), torch.arange(2)[None]
        )
    }


@pytest.mark.parametrize(
    "model",
    [{}, {"attention": "none,synaptic", "bank": "moe,swiglu"}, {"reversible": True, "bank": "hebbian"}],
    ids=str,
)
@pytest.mark.parametrize("contract", checks.CONTRACTS[:-1])
def test_a_model_with_it_keeps_the_contracts(model, contract):
    contract(nb.Config.load("quick", checks.SMALL).override({"model": model | {"conv": 4}}))


def test_decoding_from_a_tape_matches_one_pass():
    model = checks.perturbed_model(nb.Config.load("quick", checks.SMALL | {"model.conv": 4}))
    decoder, ids = Decoder(model), torch.arange(20)
    stepped = torch.stack([decoder.feed([token]) for token in ids.tolist()])
    torch.testing.assert_close(stepped, model(ids[None])[0][0], atol=1e-4, rtol=1e-4)


def test_experts_split_while_its_state_is_carried(tiny, tmp_path):
    moe = {"num_experts": 2, "splitmerge_every": 2, "splitmerge_warmup": 0, "expert": "hebbian"}
    cfg = tiny.override({"model": {"bank": "moe", "conv": 4}, "moe": moe, "train.carry_state": True})
    assert nb.train(cfg, tmp_path / "run", progress=False).model().blocks[0].bank.lineage.events


def test_it_reaches_as_far_as_its_taps_and_leaves_the_other_weights_as_they_were():
    plain = nb.Config.load("quick", {"model": {"attention": "none", "bank": "swiglu", "n_layers": 1}})
    model = nb.build_model(plain.override({"model.conv": 3}))
    ids = torch.arange(8)[None]
    change = (model(ids)[0] - model(ids.where(ids != 2, 99))[0])[0].abs().amax(1)
    assert (change > 0).tolist() == [False, False, True, True, True, False, False, False]
    for name, weight in nb.build_model(plain).named_parameters():
        assert torch.equal(model.get_parameter(name), weight)
