"""What the GPU path needs of the model and the trainer, as far as a CPU can show it."""

from itertools import product

import pytest
import torch
from helpers import ALL_OPTIONS, assert_near, assert_same_bits
from torch.utils._python_dispatch import TorchDispatchMode

import neurobench as nb
from neurobench.checks import SMALL, perturbed_model
from neurobench.config.presets import BIO
from neurobench.kernels import attend
from neurobench.kernels import attention as flex
from neurobench.model.sampling import Decoder
from neurobench.registry.names import banks
from neurobench.trainer import learner as learner_module
from neurobench.trainer.gradients import Objective
from neurobench.trainer.learner import Learner
from neurobench.trainer.world import World

OPTIONS = [
    {"model.dropout": 0.1, "train.optimizer": "adamw", "train.precision": "fp16"},
    {"train.carry_state": True, "train.reset_documents": True, "train.grad_accum": 2, "train.precision": "bf16"},
    {"model.positions": "learned", "model.window": 5, "model.gradient_checkpointing": True, "model.n_kv_heads": 1},
]
IDS = torch.randint(50, (2, 3, 80), generator=torch.Generator().manual_seed(0))


def config(options):
    return nb.Config.load("quick", SMALL | {"train.device": "cpu"} | options)


class HostReads(TorchDispatchMode):
    """Notes each operation that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
            self.seen.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("bank", "options"), [*product(banks, OPTIONS), ("hebbian", OPTIONS[1] | BIO | ALL_OPTIONS)], ids=str
)
def test_a_step_reads_nothing_on_the_host(bank, options):
    cfg = config(options | {"model.bank": bank})
    learner = Learner(nb.build_model(cfg), cfg, World(torch.device("cpu")))
    inputs = {"ids": IDS, "targets": IDS, "tokens": torch.tensor(480.0)} | (
        {"reset": IDS == 0} if cfg.train.carry_state else {}
    )
    with nb.kernels.use("reference"), HostReads() as reads:
        learner.learn(inputs), learner.learn(inputs)
        assert not reads.seen
        learner.loss_sum.item()
        assert reads.seen, "the spy works"


@pytest.mark.parametrize(
    ("bank", "options"),
    [
        *zip(["selective", "memoryless", "swiglu"], OPTIONS, strict=True),
        ("selective", OPTIONS[1]),
        ("hebbian", OPTIONS[1] | BIO | ALL_OPTIONS),
    ],
    ids=range(5),
)
def test_the_objective_compiles_with_no_graph_break(bank, options):
    torch.compiler.reset()
    cfg = config(options | {"model.bank": bank, "model.n_layers": 1})
    objective = Objective(perturbed_model(cfg).train(), cfg.train.carry_state)
    compiled, state = torch.compile(objective, fullgraph=True, dynamic=False, backend="aot_eager"), {}
    for ids in IDS:
        with torch.autocast("cpu", enabled=cfg.train.precision == "bf16"):
            nats, _, state, _ = compiled(ids, ids, ids == 0 if cfg.train.carry_state else None, state)
        nats.backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in objective.parameters())


class Replayer:
    """Stands in for CUDA: a replay runs the work again, but may leave its results only in the recorded tensors."""

    replays = 0

    def __init__(self, _device=None):
        pass

    def warmup(self, work):
        return work()

    def record(self, work):
        with torch.random.fork_rng([]):
            outputs = {name: torch.zeros_like(value) for name, value in work().items()}

        def replay():
            Replayer.replays += 1
            for name, value in work().items():
                outputs[name].copy_(value)

        return replay, outputs


def test_training_through_a_graph_gives_the_same_bits(tiny, tmp_path, monkeypatch):
    cfg = tiny.override({"train.carry_state": True, "model.dropout": 0.1, "train.grad_accum": 2})
    eager = nb.train(cfg, tmp_path / "eager")
    monkeypatch.setattr(learner_module, "uses_graph", lambda *_: True)
    monkeypatch.setattr(learner_module, "Recorder", Replayer)
    monkeypatch.setattr(Replayer, "replays", 0)
    assert_same_bits(nb.train(cfg, tmp_path / "graphed"), eager)
    assert Replayer.replays == 8


@pytest.mark.parametrize("options", [{}, BIO | ALL_OPTIONS], ids=["selective", "bio"])
def test_decoding_settles_into_a_graph_at_once_and_gives_the_same_logits(options, monkeypatch):
    monkeypatch.setattr(Replayer, "replays", 0)
    model, ids = perturbed_model(config(options)), IDS[0, 0, :30].tolist()
    decoder = Decoder(model, Replayer())
    logits = [decoder.feed(ids[:2]), *(decoder.feed([token]) for token in ids[2:])]
    assert_near(torch.stack(logits), model(torch.tensor([ids]))[0][0, 1:], 1e-5)
    assert Replayer.replays == 25


def test_a_compiled_model_takes_flex_where_it_won_and_gets_the_same(monkeypatch):
    torch.compiler.reset()
    model, graphs = perturbed_model(config({"model.d_model": 32, "model.n_layers": 1, "model.n_kv_heads": 1})), []
    monkeypatch.setattr("neurobench.kernels.attention.FLEX_WINS", {(80, 80, 12)})
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: (graphs.append(graph.code), graph)[1])
    with torch.no_grad():
        assert_near(compiled(IDS[0], reset=IDS[0] < 3)[0], model(IDS[0], reset=IDS[0] < 3)[0], 1e-5)
    assert "flex_attention" in graphs[0]


@pytest.mark.parametrize(("seconds", "scale", "wins"), [(1, 1, True), (3, 1, False), (1, 1.1, False)])
def test_flex_wins_only_if_it_is_faster_and_right(monkeypatch, seconds, scale, wins):
    trials = iter([(2, torch.ones(3)), (seconds, scale * torch.ones(3))])
    monkeypatch.setattr(flex, "_trial", lambda *_: next(trials))
    monkeypatch.setattr(flex, "FLEX_WINS", set())
    assert flex.race_flex(attend, torch.ones(1, 1, 4, 2), torch.ones(1, 1, 6, 2), 3) is wins
    assert ({(4, 6, 3)} if wins else set()) == flex.FLEX_WINS
