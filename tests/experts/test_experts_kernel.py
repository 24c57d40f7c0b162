import pytest
import torch
from kernel_cases import (
    DTYPES,
    Compiled,
    OnBackends,
    draw,
    only_on,
    outputs_and_gradients,
)

from neurobench.experts import kernel as routing
from neurobench.kernels.grouped import grouped


def through_experts(tokens, gates, weights):
    """Route, sort, multiply and collect, with the second slot empty."""
    chosen = routing.choose(gates.index_fill(1, torch.tensor(1, device=gates.device), -torch.inf), 2)
    plan = routing.sort_tokens(tokens, chosen, 2, len(weights) - 1)
    return routing.collect(grouped(routing.spread(tokens, gates, plan), weights, plan.offsets), gates, plan)


def expert_inputs(shape, dtype):
    tokens, (inputs, outputs) = shape[0] * shape[1], (shape[2], shape[1])
    return [tensor.to(dtype) for tensor in draw(3, (tokens, inputs), (tokens, 4), (4, outputs, inputs))]


class TestExperts(OnBackends):
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_experts(self, shape, dtype):
        assert not self.agree(through_experts, expert_inputs(shape, dtype))[-1][1].any()

    @only_on("interpreter")
    def test_a_wrong_grouped_backward_is_caught_on_first_use(self, monkeypatch):
        from neurobench.kernels.triton import grouped as module

        self.assert_caught_on_first_use(
            monkeypatch, module, "grouped_backward", lambda: through_experts(*expert_inputs((1, 2, 5), torch.float32))
        )


class TestCompiled(Compiled):
    @pytest.mark.parametrize(("dtype", "shape"), Compiled.cases)
    def test_experts(self, dtype, shape, compiled):
        outputs_and_gradients(through_experts, expert_inputs(shape, dtype))
        assert len(compiled) == 3
