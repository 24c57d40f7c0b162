"""A result is reused only if the code, data and settings that would compute it now are those that did."""

import importlib
import json
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import PLUGIN, assert_same_bits, contents
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench.neurons.feedforward import ReLU2
from neurobench.registry.names import banks
from neurobench.registry.source import standalone_source
from neurobench.runs.code import changed_behaviour
from neurobench.trainer import behaviour

train = partial(nb.train, progress=False)
compare = partial(nb.compare, workers=0, progress=False)
SQUASHED = PLUGIN.replace("self.up(x).tanh()", "squash(self.up(x))")


@pytest.fixture
def cfg(tiny):
    return tiny.override({"train.steps": 3, "model.n_layers": 1})


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for name in ("mine", "parts"):
        sys.modules.pop(name, None)


NOTEBOOK = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell
import neurobench as nb
from neurobench.registry.names import banks

shell, (given, cases) = InteractiveShell.instance(), json.load(sys.stdin)
sys.dont_write_bytecode = True
for name, (first, edit) in cases.items():
    found = []
    for cell in (first, "pass", edit):
        shell.run_cell(cell, store_history=True).raise_error()
        cfg = nb.Config.load("quick", given | {"model.bank": "leaky"})
        found.append(nb.train(cfg, progress=False).path.resolve())
    print(json.dumps([name, *map(str, found)]))
"""
DATACLASS = "@dataclasses.dataclass\nclass HP:\n    g: float = {}\n"
IDIOMS = """
class Mode(enum.Enum):
    SOFT = 1
    HARD = 2
class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return (x > 0).to(x)
    @staticmethod
    def backward(ctx, grad): return grad
@functools.lru_cache
def scale(width): return width**-0.5
spike, device, MODE, SEEN, MASKS = Spike.apply, torch.device("cpu"), Mode.SOFT, [], {}
log = logging.getLogger("mine")
def squash(x):
    log.debug("called")
    SEEN.append(x.mean().item())
    MASKS[x.shape[1]] = x.shape
    return scale(x.shape[-1]) * (spike(x) if MODE is Mode.HARD else x).to(device)
"""
PRELUDE = "import dataclasses, enum, functools, importlib, logging, os, pathlib, types, numpy as np, torch\n"


def in_cell(first, edit):
    return f"{PRELUDE}{first}\n{SQUASHED}", edit


def in_file(name, first, again):
    def written(text, second):
        return f"pathlib.Path('{name}.py').write_text({text!r}); os.utime('{name}.py', (0, 2e9 + {second}))\n"

    old, new = (PLUGIN.replace("tanh()", f"tanh() * {len(name)}{gain}") for gain in (".1", ".2"))
    return f"{PRELUDE}{written(old, 0)}importlib.invalidate_caches()\n{first}", written(new, 5) + again


EDITS = {
    "lambda": in_cell("G = 1.01\nsquash = lambda x: G * x", "G = 1.02"),
    "closure": in_cell(
        "def make(g):\n    def f(x): return g * x\n    return f\nsquash = make(1.03)", "squash = make(2)"
    ),
    "tensor": in_cell("T = torch.rand(1)\ndef squash(x): return T * x", "T.add_(1)"),
    "array": in_cell("A = np.ones(2, 'float32')\ndef squash(x): return A[1] * x", "A[1] = 3"),
    "partial": in_cell("squash = functools.partial(torch.clamp, max=0.1)", "squash.keywords['max'] = 0.2"),
    "module": in_cell("squash = torch.nn.LeakyReLU(0.1)", "squash.negative_slope = 0.2"),
    "object": in_cell("O = types.SimpleNamespace(g=1.04)\ndef squash(x): return O.g * x", "O.g = 1.05"),
    "default": in_cell("def squash(x, g=1.06): return g * x", "def squash(x, g=1.07): return g * x"),
    "attribute": (
        f"{PRELUDE}def squash(x): return Leaky.gain * x\n"
        + SQUASHED.replace("    def __init__", "    gain = 1.08\n    def __init__"),
        "Leaky.gain = 2",
    ),
    "dataclass": in_cell(DATACLASS.format(1.09) + "def squash(x): return HP.g * x", DATACLASS.format(1.11)),
    "one line": in_cell("class CFG: g = 1.12\ndef squash(x): return CFG.g * x", "class CFG: g = 1.13"),
    "idioms": in_cell(IDIOMS, "MODE = Mode.HARD"),
    "reload": in_file("a", "import a", "importlib.reload(a)"),
    "run": in_file("bb", "%run bb.py", "%run bb.py"),
    "autoreload": in_file("ccc", "%load_ext autoreload\n%autoreload 2\nimport ccc", "%autoreload"),
}


def test_each_kind_of_edit_in_a_notebook_makes_a_new_run_whose_saved_source_trains_the_same(cfg, tmp_path):
    sent = json.dumps([dict(cfg.given) | {"data.source": cfg.data.source}, EDITS])
    result = subprocess.run([sys.executable, "-c", NOTEBOOK], input=sent, capture_output=True, text=True)
    found = [json.loads(line) for line in result.stdout.splitlines() if line.startswith('["')]
    assert len(found) == len(EDITS) and "cannot be saved" not in result.stderr, result.stdout + result.stderr
    for name, first, again, edited in found:
        assert first == again != edited and nb.Run(first).scores != nb.Run(edited).scores, name
        nb.load_plugin((run := nb.Run(edited)).path / "plugin.py")
        assert train(run.config, tmp_path / name).scores == pytest.approx(run.scores, rel=1e-5), name
        assert run.generate("Ada", 3)


def test_a_file_that_is_edited_and_not_reloaded_is_saved_as_it_ran(cfg, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    importlib.import_module("mine")
    (tmp_path / "mine.py").write_text(PLUGIN.replace("tanh", "sigmoid"))
    assert train(cfg.override({"model.bank": "leaky"})).plugin_source == PLUGIN


LATE = PLUGIN.replace(
    "self.up(x).tanh()", "self.up(x).tanh() * (span.position < AFTER + parts.MORE + self.most)[..., None]"
)
LATE = "import parts\nAFTER = 100\n" + LATE.replace("    def __init__", "    most = 0\n\n    def __init__")


@pytest.mark.parametrize("edit", ["mine.AFTER = 200", "mine.Leaky.most = 100", "mine.parts.MORE = 100"])
def test_an_edit_that_no_fixed_input_reaches_is_another_run_and_reaches_workers_or_is_refused(cfg, tmp_path, edit):
    (tmp_path / "parts.py").write_text("MORE = 0")
    (tmp_path / "mine.py").write_text(LATE)
    mine = importlib.import_module("mine")
    first = train(cfg := cfg.override({"model.bank": "leaky", "model.context": 160}))
    exec(edit, {"mine": mine})
    edited = train(cfg)
    assert edited.scores != first.scores
    with pytest.raises(nb.NeurobenchError, match=f"edited, in {edit.split()[0].rpartition('.')[2]}"):
        nb.evaluate(first)
    if "parts" in edit:
        with pytest.raises(nb.NeurobenchError, match="another process would not train"):
            compare(cfg, ["leaky"], 1, "study", workers=1)
    else:
        nb.load_plugin(edited.path / "plugin.py")
        assert nb.evaluate(edited, score_tokens=10**6) == pytest.approx(edited.scores)


def test_a_bank_that_sees_the_future_gets_no_verdict(cfg, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN.replace("tanh()", "tanh().roll(-1, 1)"))
    nb.load_plugin("mine.py")
    with pytest.raises(nb.NeurobenchError, match="later tokens change earlier logits"):
        compare(cfg, ["relu2", "leaky"], 2, "study")


def test_the_vocabulary_that_one_text_gave_is_no_aim_for_another(cfg):
    run = train(cfg, "run")
    for other in (
        run.config.override({"data.tokenizer": "bpe"}),
        nb.Config.load("run/config.json", {"data.tokenizer": "bpe"}),
    ):
        assert other.model.vocab_size == 512 > run.config.override({"train.lr": 1}).model.vocab_size


def test_comments_and_layout_do_not_lock_a_run(cfg, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    nb.load_plugin("mine.py")
    run = train(cfg := cfg.override({"model.bank": "leaky"}))
    (tmp_path / "mine.py").write_text(
        '"""Mine."""\n# why\n' + PLUGIN.replace("tanh()", "tanh( )  # bounded") + "OTHER = 1"
    )
    nb.load_plugin("mine.py")
    assert train(cfg).path == run.path and nb.evaluate(run) == run.scores
    assert train(cfg.override({"train.steps": 5}), run.path).generate("Ada", 3)


def test_a_plugin_imports_its_sibling_also_in_workers_and_an_edit_there_counts(cfg, tmp_path, caplog):
    (folder := tmp_path / "plugins").mkdir()
    (folder / "mine.py").write_text(f"from parts import squash\n{SQUASHED}")
    runs = []
    for body in ("x.tanh()", "x.relu()", "x.relu() if x.shape[1] < 999 else x"):  # no fixed input reaches the last
        (folder / "parts.py").write_text(f"def squash(x):\n    return {body}\n")
        nb.load_plugin(folder / "mine.py")
        runs.append(compare(cfg, ["leaky"], 1, "study", workers=int(not runs)).runs["leaky", 42])
    assert len({run.path for run in runs}) == 3 and runs[0].scores != runs[1].scores
    assert "training again, because a layer's source or values were edited, in squash" in caplog.text
    for run in runs[:2]:
        with pytest.raises(nb.NeurobenchError, match="something that it uses, was edited"):
            run.generate("Ada")


def test_an_edited_built_in_bank_is_never_mixed_with_the_old_one(cfg, monkeypatch, caplog):
    cfg, search = cfg.override({"model.bank": "relu2"}), {"population": 4, "gate": False, "seeds": 2, "workers": 0}
    old = compare(cfg, ["gated", "relu2"], 1, "study", lrs=2)
    nb.tune(cfg, {"train.lr": (0.001, 0.1)}, "search", evaluations=5, progress=False, **search)
    run, before = old.runs["relu2", 42], contents(old.runs["relu2", 42].path)
    original = ReLU2.forward
    monkeypatch.setattr(ReLU2, "forward", lambda self, x, *rest: original(self, 1.001 * x, *rest))

    new, fresh = (compare(cfg, ["gated", "relu2"], 2, out, lrs=2) for out in ("study", "fresh"))
    assert new.results.loss.equals(fresh.results.loss) and new.sweep.equals(fresh.sweep)
    assert new.runs["gated", 42].path == old.runs["gated", 42].path and contents(run.path) == before
    assert "training again, because" in caplog.text and "the code now gives other logits" in caplog.text
    for use in (
        lambda: nb.evaluate(run),
        lambda: train(run.config, run.path),
        lambda: nb.tune(cfg, {"train.lr": (0.001, 0.1)}, "search", evaluations=10, **search),
    ):
        with pytest.raises(nb.NeurobenchError, match="gives other logits"):
            use()
    with pytest.raises(nb.NeurobenchError, match="another process would not train what this one has"):
        compare(cfg, ["relu2"], 1, "workers", workers=1)
    monkeypatch.setattr(ReLU2, "forward", original)
    assert nb.evaluate(run) == run.scores


def test_an_edited_optimizer_is_another_run(cfg, monkeypatch):
    run = train(cfg, "run")
    monkeypatch.setattr(behaviour, "learning_rate", lambda train, step: train.lr)
    with pytest.raises(nb.NeurobenchError, match="other optimizer steps"):
        train(cfg, run.path)


def test_another_release_trains_and_scores_again_but_goes_on_with_a_named_run(cfg, monkeypatch, caplog):
    old = compare(cfg, ["relu2"], 1, "study").runs["relu2", 42]
    scores = old.scores
    (old.path / "scores.json").write_text(json.dumps(scores | {"loss": 0.5}))  # as that release scored
    assert nb.evaluate(old)["loss"] == 0.5
    monkeypatch.setattr(nb, "__version__", "99")
    new = compare(cfg, ["relu2"], 1, "study").runs["relu2", 42]
    assert new.path != old.path and "and is now 99" in caplog.text and nb.evaluate(old) == pytest.approx(scores)
    longer = old.config.override({"train.steps": 5})
    with pytest.raises(nb.NeurobenchError, match="gave a loss of 0.5000 under neurobench 0"):
        train(longer, old.path)
    (old.path / "scores.json").write_text(json.dumps(scores))
    assert_same_bits(train(longer, old.path), train(longer, "fresh"))


def test_a_damaged_run_of_a_study_is_trained_again(cfg, caplog):
    run = (old := compare(cfg, ["relu2"], 1, "study")).runs["relu2", 42]
    loss = old.results.loss
    (run.path / "scores.json").write_text("")
    assert compare(cfg, ["relu2"], 1, "study").results.loss.equals(loss) and "is damaged" in caplog.text


def test_a_bank_that_cannot_be_saved_is_refused_before_workers_start(cfg, tmp_path, caplog):
    stages = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU())

    @nb.register_bank("staged")
    class Staged(ReLU2):
        def forward(self, x, state, span):
            return super().forward(stages(x), state, span)

    with pytest.raises(nb.NeurobenchError, match="stages has no source to save.*workers=0"):
        compare(cfg, ["gated", "staged"], 1, "study", workers=1)
    assert not (tmp_path / "study").exists()
    run = compare(cfg, ["staged"], 1, "study").runs["staged", 42]
    assert "cannot be saved as source" in caplog.text and run.generate("Ada", 3)
    stages[1] = torch.nn.SiLU()
    with pytest.raises(nb.NeurobenchError, match="was edited"):
        run.generate("Ada", 3)


def test_a_gate_that_starts_at_zero_hides_no_edit_and_float32_constants_none(cfg):
    squash, mixing = [F.gelu], torch.eye(cfg.model.d_model)

    @nb.register_bank("gated_at_zero")
    class GatedAtZero(nb.Bank):
        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.gates = torch.nn.Parameter(torch.zeros(2))

        def forward(self, x, state, span):
            return self.gates.prod() * squash[0](x @ mixing), {}

    before = behaviour.behaviour_of(cfg := cfg.override({"model.bank": "gated_at_zero"}))
    squash[0] = torch.exp
    assert "logits in float32" in changed_behaviour(before, behaviour.behaviour_of(cfg))


@pytest.mark.parametrize("bank", sorted(banks.built_in))
def test_behaviour_repeats_and_leaves_the_generators_alone(cfg, bank):
    cfg, state = cfg.override({"model.bank": bank, "model.attention": "synaptic"}), torch.get_rng_state()
    first = behaviour.behaviour_of(cfg)
    assert list(first) == ["initial weights", "logits", "gradients", "optimizer steps"]
    assert torch.equal(state, torch.get_rng_state())
    with torch.no_grad(), nb.kernels.use("rust"):
        assert behaviour.behaviour_of(cfg.override({"train.seed": 7, "train.steps": 99, "train.lr": 1})) == first


def test_a_fitness_of_ones_own_that_has_changed_is_another_search(cfg):
    best = {"rate": 0.01}
    options = {"objective": lambda cfg: 1 + abs(cfg.train.lr - best["rate"]), "evaluations": 16, "progress": False}
    for _ in range(2):
        nb.tune(cfg, {"train.lr": (0.001, 0.1)}, "search", **options)
    best["rate"] = 0.05
    with pytest.raises(nb.NeurobenchError, match="the objective now gives other answers"):
        nb.tune(cfg, {"train.lr": (0.001, 0.1)}, "search", **options)


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
NESTED = st.recursive(PLAIN, lambda x: st.lists(x) | st.tuples(x) | st.dictionaries(st.text(), x), max_leaves=8)


@given(NESTED)
def test_a_constant_is_saved_as_it_is(constant):
    def read():
        return constant

    exec(standalone_source(read, {}), fresh := {})
    assert repr(fresh["read"]()) == repr(constant)


def test_what_was_derived_is_derived_again_in_every_config_that_a_user_can_hold(cfg, tmp_path):
    cfg = cfg.override({"model.bank": "moe", "train.schedule": "cosine"})
    run = train(cfg, "run")
    search = nb.tune(cfg, {"train.lr": (0.001, 0.1)}, "search", objective=lambda cfg: cfg.train.lr, evaluations=8)
    (tmp_path / "nested.json").write_text(json.dumps(run.config.nested()))
    held = [
        run.config,
        search.config,
        search.defaults,
        compare(cfg, ["moe"], 1, "study", workers=1).runs["moe", 42].config,
    ]
    held += [nb.Config.load(file) for file in ("run/config.json", "search/best_config.json", "nested.json")]
    held += [nb.convert(run, "converted", "synaptic").config, nb.Config.load("squishy", {"train.init_from": "run"})]
    larger = {"model": {"d_model": 48, "n_heads": 6, "context": 99}, "moe.num_experts": 20, "train.steps": 777}
    for number, config in enumerate(held):
        model, moe, training = (grown := config.override(larger)).model, grown.moe, grown.train
        derived = (model.d_hidden, model.n_kv_heads, model.window, moe.max_experts, training.decay_steps)
        assert derived == (192, 6, 99, 20, 777), number


def test_what_was_given_stays_even_where_it_equals_what_would_be_derived(cfg, tmp_path):
    run = train(cfg.override({"model.window": 16}), "run")
    assert run.config.override({"model.context": 32}).model.window == 16
    assert run.config.override({"model.context": 32, "model.window": "none"}).model.window == 32
    edited = json.loads((run.path / "config.json").read_text())
    edited["model"]["d_hidden"] = 24
    (tmp_path / "edited.json").write_text(json.dumps(edited))
    assert nb.Config.load("edited.json").model.d_hidden == 24


def test_a_setting_in_a_file_that_cannot_act_is_refused_as_an_override_is(tmp_path):
    (tmp_path / "mine.toml").write_text('[model]\nbank = "swiglu"\nhalf_life_max = 64\n')
    with pytest.raises(nb.NeurobenchError, match="model.half_life_max: cannot act here"):
        nb.Config.load("mine.toml")
    assert nb.Config.load("mine.toml", {"model.bank": "stateful"}).model.half_life_max == 64
    (tmp_path / "mine.toml").write_text("[model]\nhalf_life_max = 64\n")
    assert nb.Config.load("mine.toml", {"model.bank": "swiglu"}).model.bank == "swiglu"
