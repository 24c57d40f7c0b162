import math

import pytest
import torch
from helpers import assert_near

import neurobench as nb
from neurobench.analysis.timescales import half_life
from neurobench.checks import SMALL, perturbed_model
from neurobench.model.sampling import Sampling, sample
from neurobench.trainer.memory import saved_bytes

IDS = torch.randint(50, (2, 40), generator=torch.Generator().manual_seed(0))


def small(**model):
    return perturbed_model(nb.Config.load("quick", SMALL | {"train.device": "cpu", "model": model}))


@pytest.mark.parametrize("bank", ["selective", "stateful"])
@pytest.mark.parametrize(("shortest", "longest"), [(10, 1000), (13.5, 13.5), (0.05, 2)])
def test_the_built_model_has_the_time_scales_that_were_asked_for(bank, shortest, longest):
    settings = {"bank": bank, "half_life_min": shortest, "half_life_max": longest, "init_std": 1e-6}
    model, seen = nb.build_model(nb.Config.load("quick", {"model": settings})), []
    with nb.tap(model, seen.append, names=["decay"]):
        model(IDS)
    for signal in seen:
        assert_near(half_life(signal.value[0, 0]), torch.logspace(math.log10(shortest), math.log10(longest), 256), 1e-3)
    assert len(seen) == 2


@pytest.mark.parametrize("bank", ["selective", "stateful", "memoryless", "gated", "swiglu", "relu2"])
def test_tapping_changes_no_logit(bank):
    model, seen = small(bank=bank), []
    with nb.tap(model, seen.append):
        tapped = model(IDS)[0]
    assert_near(tapped, model(IDS)[0], 1e-5)
    assert all(signal.value.ndim == len(signal.axes) for signal in seen) and "hidden" in {
        signal.name for signal in seen
    }


def test_an_edit_to_state_is_the_same_as_passing_that_state_in():
    model = small(n_layers=1, attention="none")
    at_9 = (torch.arange(40) == 9)[:, None]
    with nb.tap(model, edit=lambda signal: nb.Edit(at_9, 0.7), names=["state"]):
        edited = model(IDS)[0]
    state = model(IDS[:, :10])[2] | {"blocks.0.bank.state": torch.full((2, 37), 0.7)}
    assert_near(edited[:, 10:], model(IDS[:, 10:], state=state)[0], 1e-5)


def test_only_state_reaches_past_the_window():
    changed = IDS.clone()
    changed[:, 0] += 1
    for bank, reached in (("swiglu", 11), ("selective", 39)):
        model = small(bank=bank, n_layers=1)
        differs = (model(IDS)[0] != model(changed)[0]).any(2).any(0)
        assert differs.nonzero().max() == reached


def test_the_loss_is_the_mean_over_counted_targets():
    targets = torch.zeros_like(IDS).masked_fill(IDS > 25, -100)
    logits, loss, _ = small()(IDS, targets)
    assert_near(loss, -logits.log_softmax(-1)[..., 0][IDS <= 25].mean(), 1e-6)


@pytest.mark.parametrize(
    "setting", [{"rope_theta": 10}, {"positions": "learned"}, {"window": 3}, {"tie_head": False}, {"init_std": 0.02}]
)
def test_model_settings_act(setting):
    assert (small(**setting)(IDS)[0] - small()(IDS)[0]).abs().max() > 1e-2


def test_dropout_acts_in_training_only():
    model = small(dropout=0.1)
    assert torch.equal(model(IDS)[0], small()(IDS)[0])
    assert not torch.equal(model.train()(IDS)[0], model(IDS)[0])


def test_checkpointing_saves_memory_and_outlives_a_backend_block():
    model = small(gradient_checkpointing=True)
    assert saved_bytes(model, 40, "fp32") < saved_bytes(small(), 40, "fp32") / 3
    with nb.kernels.use("reference"):
        loss = model(IDS, IDS)[1]
    loss.backward()
    assert model.blocks[0].bank.log_rate.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": IDS - 1}, "token id -1 is out of range"),
        ({"ids": IDS, "targets": IDS + 50}, "targets: token id"),
        ({"ids": IDS.float()}, "must be integers"),
        ({"ids": IDS[:, :0]}, "must be integers of shape"),
        ({"ids": IDS, "reset": IDS[:, :3] > 0}, "reset must have the shape"),
        ({"ids": IDS, "state": {"position": torch.zeros(5)}}, "state is for 5 sequences"),
        ({"ids": IDS.repeat(1, 3)}, "120 tokens are more than the 80 learned positions"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        small(positions="learned")(**arguments)


def test_learned_positions_bound_a_stream_and_a_sample():
    model = small(positions="learned")
    with pytest.raises(nb.NeurobenchError, match="81 tokens"):
        model(IDS[:, :1], state=model(IDS.repeat(1, 2))[2])
    assert len(list(sample(model, [1] * 70, Sampling()))) == 11
    with pytest.raises(nb.NeurobenchError, match="exceed the 80 learned positions"):
        next(sample(model, [1] * 70, Sampling(max_tokens=12)))


def test_samples_follow_the_distribution_cut_to_top_k():
    model = small()
    top = (model(torch.tensor([[3]]))[0][0, 0] / 2).topk(3)
    drawn = [next(sample(model, [3], Sampling(temperature=2, top_k=3, top_p=1, seed=seed))) for seed in range(400)]
    shares = torch.tensor(drawn).bincount(minlength=50)[top.indices] / 400
    assert shares.sum() == pytest.approx(1) and (shares - top.values.softmax(0)).abs().max() < 0.08


def test_the_model_compiles_whole_around_the_rust_kernels():
    model, results = small(n_layers=1), []
    for run in (torch.compile(model, fullgraph=True), model):
        loss = run(IDS, IDS.flip(1))[1]
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    for compiled, eager in zip(*results, strict=True):
        assert_near(compiled, eager, 1e-4)
