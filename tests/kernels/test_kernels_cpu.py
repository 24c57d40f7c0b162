"""The kernels that only the CPU has, against the float64 reference at any shape."""

import pytest
import torch
from helpers import assert_near
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import DTYPES, TOLERANCE, draw, outputs_and_gradients

from neurobench.kernels import attend, summed_loss, use
from neurobench.kernels.matmul import linear
from neurobench.kernels.norm import RMSNorm
from neurobench.kernels.rotary import Rotary, rotated_parts
from neurobench.neurons.feedforward import activate, activation_equations
from neurobench.synapses.hebbian.store import read_and_write

SIZES, TYPES = st.integers(2, 75), st.sampled_from(DTYPES)


def agree(function, inputs):
    with use("reference"):
        expected = outputs_and_gradients(function, [tensor.double() for tensor in inputs])
    with use("rust"):
        for ours, theirs in zip(outputs_and_gradients(function, inputs), expected, strict=True):
            assert_near(ours, theirs, TOLERANCE[ours.dtype])


@given(SIZES, SIZES)
def test_norm(rows, width):
    def normed(x, weight):
        return torch.func.functional_call(RMSNorm(width), {"weight": weight}, x[..., 1:])

    agree(normed, draw(rows, (2, rows, width + 1), (width,)))


@given(SIZES, SIZES, st.integers(1, 3), TYPES)
def test_activations(rows, neurons, parts, dtype):
    agree(lambda x: activate(x, parts), [2 * draw(rows, (2, rows, parts * neurons))[0].to(dtype)])


@pytest.mark.parametrize("parts", [1, 2, 3])
def test_an_activation_drops_the_same_neurons_in_both_passes_and_keeps_nan(parts):
    x = draw(0, (50, parts * 40))[0].abs()
    ours = outputs_and_gradients(lambda x: activate(x, parts, 0.25), [x])
    expected = outputs_and_gradients(lambda x: activation_equations(x, parts) * (ours[0] != 0) / 0.75, [x.double()])
    assert abs((ours[0] == 0).float().mean() - 0.25) < 0.04
    for actual, wanted in zip(ours, expected, strict=True):
        assert_near(actual, wanted, TOLERANCE[torch.float32])
    assert activate(torch.full((1, parts), torch.nan), parts).isnan().all()


@given(SIZES, st.integers(1, 40), st.booleans(), TYPES)
def test_rotation(time, half, shared, dtype):
    rotation = Rotary(2 * half, 100)(torch.arange(time) + torch.arange(1 if shared else 3)[:, None])
    agree(lambda x: tuple(rotated_parts(x, [2, 1, 1], rotation)), [draw(time, (3, time, 4, 2 * half))[0].to(dtype)])


@given(SIZES, st.integers(2, 300))
def test_loss(rows, vocabulary):
    targets = torch.arange(rows).remainder(vocabulary).masked_fill(torch.arange(rows) % 3 == 1, -100)
    agree(lambda hidden, weight: summed_loss(hidden, weight, targets), draw(rows, (rows, 5), (vocabulary, 5)))


@given(st.integers(1, 200), st.integers(1, 300), st.integers(1, 300))
def test_linear(rows, inputs, outputs):
    agree(lambda x, weight: linear(x[..., 1:], weight), draw(rows, (3, rows, inputs + 1), (outputs, inputs)))


@given(st.integers(3, 200), st.integers(1, 20), SIZES, st.floats(0.3, 0.999), st.booleans())
def test_fast_weights(time, rank, units, decay, masked):
    query, key, value, store, chance = draw(time, *[(2, time, rank)] * 2, (2, time, units), (2, rank, units), (2, time))
    masks = (chance > 2, chance > -0.5) if masked else (None, None)

    def stored(query, key, value, log_decay):
        return read_and_write(query, key, value, log_decay, store.to(query), *masks)

    agree(stored, [query, key, value, torch.tensor([decay]).log()])


@given(
    st.integers(32, 150),
    st.integers(0, 90),
    st.integers(2, 150),
    st.integers(2, 100),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_attention(time, cached, window, width, dtype):
    reach = torch.arange(cached, cached + time).clamp(max=window - 1)[None]
    agree(
        lambda *x: attend(*x, reach, window),
        [x.to(dtype) for x in draw(time, (2, 4, time, width), *[(2, 2, cached + time, width)] * 2)],
    )
