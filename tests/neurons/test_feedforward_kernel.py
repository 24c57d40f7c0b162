import pytest
import torch
from helpers import assert_near
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import SIZES, TOLERANCE, TYPES, Boundary, agree, draw, outputs_and_gradients

from neurobench.neurons.feedforward import activate, activation_equations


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


class TestBoundary(Boundary):
    kernels = {"swiglu": (lambda x: activate(x, 2), [(3, 8)])}
    refused = {
        "probability nan": lambda: activate(torch.ones(2, 4), 2, torch.nan),
        "parts 4": lambda: activate(torch.ones(2, 4), 4),
    }
