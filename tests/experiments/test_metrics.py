import json
import math
import sys

import pytest
import torch
from helpers import PLUGIN, TINY, cli, contents

import neurobench as nb
from neurobench.experiments.results_file import analyse, read_results
from neurobench.jobs.runner import run_job
from neurobench.registry.names import REGISTRIES
from neurobench.reports import outcome, searching

METRIC = """
import neurobench as nb

SCALE = 2


def scaled(value):
    return SCALE * value


@nb.register_metric("Mine", better="higher")
def mine(run):
    return scaled(run.scores["loss"])
"""
ARMS = {"slow": {"train.lr": 1e-5}, "fast": {"train.lr": 1e-2}}


def compare(*arguments, **options):
    return nb.compare(*arguments, **{"workers": 0, "progress": False} | options)


def load(folder, text):
    (folder / "mine.py").write_text(text)
    nb.load_plugin(folder / "mine.py")


def forget():
    for registry in REGISTRIES:
        for name in registry.keys() - registry.built_in:
            del registry[name]


def journal(folder):
    return [json.loads(line) for line in (folder / "trials.jsonl").read_text().splitlines()]


def test_the_direction_decides_the_verdict_and_needs_no_plugin_later(tiny, tmp_path):
    load(tmp_path, METRIC)
    study = compare(tiny, ARMS, 3, tmp_path / "out", metric="Mine")
    assert (study.results.Mine == 2 * study.results.loss).all()
    assert study.differences().verdict.tolist() == ["worse"] and study.differences("loss").verdict.tolist() == [
        "better"
    ]
    assert "loss" in set(study.other_differences.metric) and "Mine" not in set(study.other_differences.metric)

    forget()
    opened = nb.Study.open(tmp_path / "out")
    assert repr(opened).startswith("fast is worse than slow: Mine") and "mean Mine" in opened.markdown()
    assert all("Mine" in part(opened) for part in (outcome.summary, outcome.differences, outcome.details))
    opened.save(tmp_path / "tables")
    from_file = analyse(read_results(tmp_path / "tables/results.csv")).set_index("metric").verdict
    assert (from_file["mine"], from_file["loss"]) == ("worse", "better")
    printed = cli("stats", tmp_path / "out").stdout
    assert "Mine: higher is better" in printed and repr(opened) in printed


def test_a_value_is_computed_again_when_its_code_changes_and_only_then(tiny, tmp_path):
    def ratios(text):
        load(tmp_path, text)
        results = compare(tiny, ARMS, 1, tmp_path / "out", metric="loss,Mine").results
        return set((results.Mine / results.loss).round(9)), len(journal(tmp_path / "out"))

    study = compare(tiny, ARMS, 1, tmp_path / "out")
    trained = [contents(run) for run in study.runs.values()]
    assert ratios(METRIC) == ({2}, 4)
    with pytest.raises(nb.NeurobenchError, match="compare again with metric='Mine'"):
        study.verdicts("Mine")
    assert ratios(METRIC.replace("    return SCALE", "    # a comment\n    return SCALE")) == ({2}, 4)
    assert ratios(METRIC.replace("SCALE = 2", "SCALE = 3")) == ({3}, 6)
    assert ratios(METRIC.replace("SCALE * value", "-SCALE * value")) == ({-2}, 8)
    late = METRIC.replace("    return SCALE * value", "    import late_scale\n\n    return late_scale.SCALE * value")
    for scale in (5, 7):
        (tmp_path / "late_scale.py").write_text(f"SCALE = {scale}{' ' * scale}\n")
        assert ratios(late)[0] == {scale}
        del sys.modules["late_scale"]  # as in a new process
    assert [contents(run) for run in study.runs.values()] == trained
    assert "Mine" not in compare(tiny, ARMS, 1, tmp_path / "out").results
    assert not (tmp_path / "out/plugin.py").exists()


def test_workers_compute_a_metric_from_a_cell_and_the_folder_keeps_all_the_code(tiny, tmp_path):
    load(tmp_path, PLUGIN)

    @nb.register_metric("noisy", better="lower")
    def noisy(run):
        return run.model()(torch.randint(5, (1, 8)))[0].std()

    options = {"arms": ["relu2", "leaky"], "seeds": 1, "metric": "noisy"}
    there = compare(tiny, out=tmp_path / "there", workers=1, **options)
    forget()
    nb.load_plugin(tmp_path / "there/plugin.py")
    here = compare(tiny, out=tmp_path / "here", **options)
    assert here.results.noisy.tolist() == there.results.noisy.tolist() and here.results.noisy.nunique() == 2
    compare(tiny, out=tmp_path / "there", **options)
    assert len(journal(tmp_path / "there")) == 4


def test_a_plugin_that_the_study_did_not_write_is_left_alone(tiny, tmp_path):
    load(tmp_path, METRIC)
    (tmp_path / "plugin.py").write_text("# notes\n")
    with pytest.raises(nb.NeurobenchError, match="the study did not write it"):
        compare(tiny, ARMS, 1, tmp_path, metric="Mine")
    compare(tiny, {"one": {}}, 1, tmp_path)
    assert (tmp_path / "plugin.py").read_text() == "# notes\n"


def test_a_failing_metric_is_named_and_loses_no_run(tiny, tmp_path):
    for value in (math.nan, math.inf, None, "1.0", [1.0], torch.ones(2), {"a": 1}):
        nb.register_metric("bad", better="lower")(lambda run, value=value: value)
        with pytest.raises(nb.NeurobenchError, match=r"metric 'bad', on the run slow-.* not one finite number"):
            compare(tiny, ARMS, 1, tmp_path, metric="bad")
    nb.register_metric("bad", better="lower")(lambda run: 1 / 0)
    with pytest.raises(nb.NeurobenchError, match="raised ZeroDivisionError"):
        compare(tiny, ARMS, 1, tmp_path, metric="bad")
    with pytest.raises(nb.NeurobenchError, match="no run has a needle_accuracy"):
        compare(tiny, ARMS, 1, tmp_path, metric="needle_accuracy")
    assert compare(tiny, ARMS, 1, tmp_path, metric="accuracy").differences().better.tolist() == ["higher"]
    assert [row["status"] for row in journal(tmp_path)] == ["finished"] * 2


def test_no_column_of_the_results_can_be_a_metrics_name(tiny, tmp_path):
    study = compare(tiny, ["relu2"], 1, tmp_path, sizes=[8, 16])
    for name in [*study.results, "Loss", "needle_accuracy/64", "withheld", "fitness", "composite"]:
        with pytest.raises(nb.NeurobenchError, match="register it under another"):
            nb.register_metric(name, better="lower")(lambda run: 1)
            compare(tiny, ["relu2"], 1, tmp_path, metric=name)


def test_the_job_takes_a_metric_from_a_plugin(text_file, tmp_path):
    (tmp_path / "mine.py").write_text(METRIC)
    parameters = {"arms": ARMS, "seeds": 2, "metric": "Mine", "workers": 0, "plugin": str(tmp_path / "mine.py")}
    folder = run_job("compare", TINY | parameters | {"data.source": str(text_file), "out": str(tmp_path / "out")})
    assert "mean Mine" in (folder / "report.html").read_text() and (folder / "plugin.py").read_text() == METRIC


def test_a_search_climbs_a_metric_on_the_tuning_text(tiny, tmp_path):
    seen = []

    @nb.register_metric("decay", better="higher")
    def decay(run):
        seen.append(run.corpus().layout.split)
        return run.config.train.weight_decay + 1e-4 * run.scores["loss"]

    options = {"fitness": "decay", "evaluations": 10, "population": 4, "gate": False, "seeds": 2, "workers": 0}
    space = {"train.weight_decay": (0, 1)}
    search = nb.tune(tiny, space, tmp_path, progress=False, **options)
    assert search.best["train.weight_decay"] > tiny.train.weight_decay
    split = nb.prepare(tiny).layout.split
    assert max(seen[:-4]) < split and seen[-4:] == [split] * 4
    assert all((tmp_path / folder / "scores.json").exists() for folder in search.results.folder)

    nb.register_metric("decay", better="higher")(lambda run: run.config.train.weight_decay)
    with pytest.raises(nb.NeurobenchError, match="holds a different search: the objective's source"):
        nb.tune(tiny, space, tmp_path, progress=False, **options)
    with pytest.raises(nb.NeurobenchError, match="predicts only the loss"):
        nb.tune(tiny, space, tmp_path, extrapolate=0.8, **options)
    forget()
    assert "winner is better than defaults: decay +" in searching.summary(nb.Search(tmp_path))
