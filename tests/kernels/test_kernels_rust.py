import pytest
import torch
from helpers import assert_near
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import KernelCases, bank_inputs, draw, outputs_and_gradients
from synapse_cases import SynapseCases

import neurobench as nb
from neurobench.kernels import attend, backends, neuron_bank, scan, summed_loss, use
from neurobench.kernels.attention import visible


class TestRust(KernelCases, SynapseCases):
    backend = "rust"


def test_the_thread_count_does_not_change_a_bit():
    inputs, threads, results = bank_inputs((1, 300, 700), 4), torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        torch.manual_seed(0)
        results.append(outputs_and_gradients(lambda *x: neuron_bank(*x, probability=0.1), inputs))
    torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_offsets_past_32_bits(tmp_path):
    sparse = torch.from_file(str(tmp_path / "sparse"), shared=True, size=2**32 + 64, dtype=torch.bfloat16)
    update = sparse.as_strided((2, 2, 16), (2**32, 16, 1))
    update[1] = 1
    assert scan(torch.ones_like(update), update)[:, :, 0].tolist() == [[0, 0], [1, 2]]


def test_large_outputs_behave_as_ordinary_tensors():
    update = torch.ones(1, 1100, 1000, requires_grad=True)
    states = scan(torch.tensor(0.5), update)
    (states + 0).sum().backward()
    assert update.grad[0, 0, 0] == 2
    with torch.inference_mode():
        assert scan(torch.tensor(0.5), update).mul_(2)[0, -1, -1] == 4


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


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 3), (2, 3)], "batch, time, channels"),
        ([(2, 3, 4), (2, 3, 5)], "decay \\(2, 3, 4\\)"),
        ([(2, 3, 4), (2, 3, 4), (3, 4)], "initial must have"),
    ],
)
def test_wrong_shapes_are_named(shapes, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        scan(*map(torch.zeros, shapes))


def test_without_the_extension_the_reference_runs_and_says_so(monkeypatch):
    monkeypatch.setitem(backends._INSTALLED, "rust", False)
    with pytest.warns(RuntimeWarning, match="REFERENCE path"):
        assert scan(torch.ones(1, 2, 1), torch.ones(1, 2, 1)).flatten().tolist() == [1, 2]
    with use("rust"), pytest.raises(nb.NeurobenchError, match="not installed"):
        scan(torch.ones(1, 2, 1), torch.ones(1, 2, 1))
