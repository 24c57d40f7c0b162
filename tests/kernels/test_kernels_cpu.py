"""The shared kernels that only the CPU has, against the float64 reference at any shape."""

import pytest
import torch
from helpers import assert_near
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import SIZES, TYPES, agree, draw, outputs_and_gradients

import neurobench as nb
from neurobench.kernels import attend, backends, scan, summed_loss, use
from neurobench.kernels.attention import visible
from neurobench.kernels.matmul import linear
from neurobench.kernels.norm import RMSNorm
from neurobench.kernels.rotary import Rotary, rotated_parts


@given(SIZES, SIZES)
def test_norm(rows, width):
    def normed(x, weight):
        return torch.func.functional_call(RMSNorm(width), {"weight": weight}, x[..., 1:])

    agree(normed, draw(rows, (2, rows, width + 1), (width,)))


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


@given(st.integers(1, 150), st.integers(0, 20), st.integers(1, 140), st.sampled_from([1, 2]))
def test_attention_dropout_is_one_mask_on_the_reference_weights(time, cached, window, groups):
    keys = time + cached
    query, key, value = draw(time, (2, 2, time, keys), (2, 2 // groups, keys, keys), (2, 2 // groups, keys, keys))
    reach = torch.stack([torch.arange(cached, keys), torch.arange(time) % 50]).clamp(max=window - 1)

    def ours(*inputs):
        torch.manual_seed(0)
        return attend(*inputs, reach, window, 0.3)

    kept = ours(query, key, torch.eye(keys).expand_as(value)) != 0  # with these values the output is the weights

    def theirs(query, key, value):
        scores = (query @ key.mT / keys**0.5).masked_fill(~visible(reach, keys), -torch.inf)
        return (scores.softmax(-1) * kept / 0.7) @ value

    expected = outputs_and_gradients(theirs, [query.double(), key.double(), value.double()])
    for actual, wanted in zip(outputs_and_gradients(ours, [query, key, value]), expected, strict=True):
        torch.testing.assert_close(actual, wanted.float(), atol=2e-5, rtol=1e-4)
    if (seen := visible(reach, keys).sum() * 2) > 2000:
        assert abs(kept.sum() / seen - 0.7) < 0.05


@given(st.integers(1, 400), st.integers(0, 30), st.integers(1, 200))
def test_blockwise_attention_equals_one_big_mask(time, cached, window):
    inputs = draw(time, (1, 4, time, 6), (1, 2, time + cached, 6), (1, 2, time + cached, 6))
    reach = torch.arange(cached, cached + time).clamp(max=window - 1)[None]
    mask, sdpa = visible(reach, time + cached), torch.nn.functional.scaled_dot_product_attention
    expected = outputs_and_gradients(lambda *x: sdpa(*x, mask, enable_gqa=True), inputs)
    torch.testing.assert_close(outputs_and_gradients(lambda *x: attend(*x, reach, window), inputs), expected)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_the_loss_counts_id_0_and_ignores_only_minus_100(precision):
    hidden, weight = draw(0, (700, 8), (9000, 8))
    targets = torch.tensor([0, -100, 8999, 5]).repeat(175)
    with use("reference"):
        expected = outputs_and_gradients(lambda *x: summed_loss(*x, targets), [hidden.double(), weight.double()])

    def ours(*inputs):
        with torch.autocast("cpu", enabled=precision == torch.bfloat16):
            return summed_loss(*inputs, targets)

    for actual, wanted in zip(outputs_and_gradients(ours, [hidden, weight]), expected, strict=True):
        assert_near(actual, wanted, 1e-5 if precision == torch.float32 else 2e-2)


def test_without_the_extension_the_reference_runs_and_says_so(monkeypatch):
    monkeypatch.setitem(backends._INSTALLED, "rust", False)
    with pytest.warns(RuntimeWarning, match="REFERENCE path"):
        assert scan(torch.ones(1, 2, 1), torch.ones(1, 2, 1)).flatten().tolist() == [1, 2]
    with use("rust"), pytest.raises(nb.NeurobenchError, match="not installed"):
        scan(torch.ones(1, 2, 1), torch.ones(1, 2, 1))
