"""Attentions, patterns and tasks in studies, searches and reports."""

import subprocess
import sys

import nbformat
import pytest
from helpers import ATTENTION_PLUGIN, PLUGIN, TINY, cli

import neurobench as nb
from neurobench.experiments.compare.arms import design
from neurobench.reports import neurons, outcome
from neurobench.runs.folder import list_runs


def compare(*arguments, **options):
    return nb.compare(*arguments, **{"workers": 0, "progress": False} | options)


@pytest.fixture(autouse=True)
def linear(tmp_path_factory):
    (plugin := tmp_path_factory.mktemp("plugin") / "mine.py").write_text(ATTENTION_PLUGIN)
    nb.load_plugin(plugin)


def register_bank(name, folder):
    (folder / "bank.py").write_text(PLUGIN.replace('"leaky"', repr(name)))
    nb.load_plugin(folder / "bank.py")


@pytest.mark.parametrize(
    ("arms", "slot", "values"),
    [
        (["softmax", "linear"], "attention", ["softmax", "linear"]),
        ("linear,softmax", "attention", ["linear", "softmax"]),
        ("none,softmax", "attention", ["none", "softmax"]),
        (["linear,softmax", "softmax"], "attention", ["linear,softmax", "softmax"]),
        ([["linear", "softmax"], "softmax"], "attention", ["linear,softmax", "softmax"]),
        ("['linear,softmax', 'softmax']", "attention", ["linear,softmax", "softmax"]),
        ('["selective,swiglu", "swiglu"]', "bank", ["selective,swiglu", "swiglu"]),
    ],
)
def test_bare_names_fill_their_slot(tiny, arms, slot, values):
    planned = design(tiny, arms)
    assert list(planned) == [getattr(arm.config.model, slot) for arm in planned.values()] == values


def test_names_that_leave_unclear_what_differs_are_refused(tiny, tmp_path):
    refused = {"swiglu,linear": "mix banks and attentions", "linear,softmax,softmax": "a pattern needs quotes"}
    for arms, message in (refused | {"softmax,linaer": "did you mean 'linear'"}).items():
        with pytest.raises(nb.NeurobenchError, match=message):
            design(tiny, arms)
    register_bank("linear", tmp_path)
    with pytest.raises(nb.NeurobenchError, match="name both banks and attentions"):
        design(tiny, ["linear"])
    assert design(tiny, ["softmax", "linear"])["linear"].overrides == {"model.attention": "linear"}
    assert design(tiny, ["relu2", "linear"])["linear"].overrides == {"model.bank": "linear"}
    layers = {(arm.config.model.attention, arm.config.model.bank) for arm in design(tiny, "ablation,linear").values()}
    assert {("linear", "relu2"), ("softmax", "linear")} <= layers


def test_an_attention_and_its_switch_are_in_the_ablation_of_a_pattern(tiny):
    hybrid = tiny.override({"model.attention": "linear,softmax", "model.bank": "selective,swiglu", "model.retain": 0.5})
    arms = design(hybrid, "ablation,retain")
    assert arms["plain + model.retain"].control == "plain + linear" and arms["plain + linear"].control == "plain"
    models = {name: arm.config.model for name, arm in arms.items()}
    assert (models["plain"].attention, models["plain"].bank) == ("softmax", "relu2")
    assert (models["plain + linear"].retain, models["plain + model.retain"].retain) == (0, 0.5)


def test_a_study_of_layers_that_differ_is_matched_reported_and_listed(tiny, tmp_path):
    cfg = tiny.override({"model.bank": "swiglu,selective", "model.n_layers": 2})
    study = compare(cfg, ["softmax", "none,linear", "linear,softmax"], 1, tmp_path, match="parameters,flops")
    for run in study.runs.values():
        assert nb.count_parameters(run.model()) == pytest.approx(study.results.parameters[0], rel=0.02)
    assert study.results.d_hidden[1] > study.results.d_hidden[0]
    assert study.results.flops.tolist() == pytest.approx([study.results.flops[0]] * 3, rel=1 / 12)
    assert "withheld" not in study.results

    assert neurons.state_zeroed(study).count("<td>memory") == 2 and "Layer 1 of" in neurons.selectivity(study)
    assert neurons.half_lives(study) and neurons.samples(study) and neurons.explorer(study)
    assert "model.attention=&#34;none,linear&#34;" in outcome.details(study)

    run = study.runs["linear,softmax", 42]
    assert run.path.name.startswith("linear_softmax-") and "with attention linear,softmax" in repr(run)
    assert {row["attention"] for row in list_runs(tmp_path)} == set(study.arms)


def test_a_report_looks_into_an_attentions_memory_where_no_bank_has_state(tiny, tmp_path):
    study = compare(tiny.override({"model.bank": "relu2"}), ["softmax,linear"], 1, tmp_path)
    assert "<td>memory" in neurons.state_zeroed(study) and neurons.half_lives(study)
    assert "memory_decay" in neurons.explorer(study) and neurons.selectivity(study) is None


def test_a_layer_whose_operations_cannot_be_counted_is_not_called_matched(tiny, tmp_path):
    @nb.register_attention("whole")
    class Whole(nb.Attention):
        def forward(self, x, state, span):
            return x[[1]], state  # it takes no batch of one

    with pytest.raises(nb.NeurobenchError, match="match=flops: arm 'whole' fails when its operations are counted"):
        compare(tiny, ["softmax", "whole"], 1, tmp_path, match="flops")


def test_a_search_moves_an_attentions_setting(tiny, tmp_path):
    options = {"evaluations": 5, "population": 4, "gate": False, "seeds": 2, "workers": 0, "progress": False}
    search = nb.tune(
        tiny.override({"model.attention": "linear,softmax"}), {"model.retain": (0, 0.99)}, tmp_path, **options
    )
    assert search.history.fitness.nunique() == 4
    assert nb.Run(tmp_path / search.results.folder[1]).config.model.retain == search.best["model.retain"]
    assert (tmp_path / "plugin.py").read_text() == ATTENTION_PLUGIN


TASK = """
LONGEST = 6


@nb.register_task("parity")
def parity(rng):
    bits = rng.integers(2, size=rng.integers(3, LONGEST + 1))
    return [*bits, "=", bits.sum() % 2], [False] * (len(bits) + 1) + [True]


@nb.register_metric("errors", better="lower")
def errors(run):
    return 1 - nb.evaluate(run, progress=False, score_tokens=10_000)["accuracy"]
"""
SETTINGS = {key: value for key, value in TINY.items() if key != "data.tokenizer"}
SETTINGS |= {"data.source": "parity", "data.documents": 300}
STUDY = f"""
cfg = nb.Config.load("quick", {SETTINGS!r})
nb.compare(cfg, ["softmax", "linear,softmax"], 2, "study", metric="errors", lrs=2, workers=1, progress=False)
"""


@pytest.mark.parametrize("where", ["script", "notebook"])
def test_workers_train_on_a_task_and_the_folder_repeats_the_study(tmp_path, where):
    cells = [ATTENTION_PLUGIN, TASK, STUDY]
    if where == "script":
        (tmp_path / "study.py").write_text("\n".join(cells))
        subprocess.run([sys.executable, "study.py"], cwd=tmp_path, check=True)
    else:
        from nbclient import execute

        execute(nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)]), cwd=tmp_path)
    study = nb.Study.open(tmp_path / "study")
    assert study.results.errors.tolist() == pytest.approx((1 - study.results.accuracy).tolist())
    if where == "notebook":
        journal = (tmp_path / "study/trials.jsonl").read_text()
        words = ['arms=["softmax", "linear,softmax"]', "seeds=2", "metric=errors", "lrs=2"]
        words += [f"{key}={value}" for key, value in SETTINGS.items()]
        again = cli("run", "compare", *words, "--plugin", "study/plugin.py", "--out", "study", cwd=tmp_path)
        assert study.verdicts()[0] in again.stdout, again.stderr
        assert (tmp_path / "study/trials.jsonl").read_text() == journal
