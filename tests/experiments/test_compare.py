import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import PLUGIN, TINY, assert_same_bits, command, contents, wait_for, words

import neurobench as nb
from neurobench.config.mechanisms import mechanisms
from neurobench.config.presets import BIO
from neurobench.evaluation import scores
from neurobench.experiments.compare.arms import design
from neurobench.experiments.compare.fairness import match_parameters
from neurobench.experiments.results_file import analyse, read_results
from neurobench.experiments.workers import trials
from neurobench.neurons.feedforward import ReLU2
from neurobench.reports import neurons, outcome
from neurobench.runs.files import read_rows
from neurobench.trainer.learner import Learner


def compare(*arguments, **options):
    return nb.compare(*arguments, **{"workers": 0, "progress": False} | options)


@pytest.fixture
def leaky(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    nb.load_plugin(tmp_path / "mine.py")


def test_arms_are_matched_paired_and_skipped_on_a_rerun(tiny, tmp_path, monkeypatch, leaky):
    seen, learn = [], Learner.learn
    monkeypatch.setattr(
        Learner, "learn", lambda self, inputs: (seen.append(inputs["ids"].tolist()), learn(self, inputs))
    )
    arms = {
        "relu2": {"model.bank": "relu2"},
        "mine": {"model.bank": "leaky"},
        "bare": {"model.attention": "none", "model.dropout": 0.1},
    }
    study = compare(tiny, arms, [3, 8], tmp_path / "out")

    by_seed = np.array(seen).reshape(2, 3, -1)
    assert (by_seed == by_seed[:, :1]).all() and (by_seed[0] != by_seed[1]).any()
    assert study.results.parameters.max() / study.results.parameters.min() < 1.015
    assert "model.dropout=0.1" in outcome.details(study).partition("Where bare differs")[2]
    assert "mine" in neurons.state_zeroed(study) and neurons.half_lives(study)

    before = contents(tmp_path / "out")
    again = compare(tiny, arms, [3, 8], tmp_path / "out")
    assert len(seen) == 72 and contents(tmp_path / "out") == before
    assert again.verdicts() == study.verdicts() == nb.Study.open(tmp_path / "out").verdicts()
    renamed = compare(tiny, {"renamed": arms["relu2"]}, [3], tmp_path / "out")
    assert len(seen) == 72 and renamed.runs["renamed", 3].path == study.runs["relu2", 3].path


def test_a_worker_gives_the_bits_of_this_process_for_a_bank_from_a_cell(tiny, tmp_path):
    @nb.register_bank("doubled")
    class Doubled(ReLU2):
        def forward(self, x, state, span):
            return super().forward(2 * x, state, span)

    cfg = tiny.override({"model.dropout": 0.1})
    here, there = (compare(cfg, ["doubled", "gated"], 2, tmp_path / str(count), workers=count) for count in (0, 1))
    for key, run in here.runs.items():
        assert_same_bits(run, there.runs[key])
    assert there.timing["runs"] == 4 and 0 < there.timing["orchestration"] < 1


def test_failed_runs_are_reported_and_names_stay_text(tiny, tmp_path):
    @nb.register_bank("brittle")
    class Brittle(ReLU2):
        def forward(self, x, state, span):
            raise IndexError("<b>off by one")

    hostile, huge = "=<script>$x^$/..", {"model.d_hidden": 2**24, "model.n_layers": 4096}
    arms = {"_plain": {}, hostile: {"train.lr": 1e30}, "narrow": {"model.d_hidden": 3}}
    study = compare(tiny, arms | {"huge": huge, "brittle": {"model.bank": "brittle"}}, 2, tmp_path, match=False)
    statuses = study.results.groupby("arm", sort=False).status.agg(set).tolist()
    assert statuses == [{"finished"}, {"diverged"}, {"finished"}, {"out of memory"}, {"crashed"}]
    assert (study.differences().verdict == "diverged").tolist() == [True, False, True, True]
    assert study.results.d_hidden.tolist()[:3] == [64, 64, 3]
    assert all(run.path.parent == tmp_path for run in study.runs.values())

    parts = [outcome.summary, outcome.differences, outcome.loss_curves, outcome.details]
    page = "".join(part(study) for part in [*parts, neurons.half_lives, neurons.samples])
    assert "&lt;script&gt;" in page and "<script>" not in page + neurons.explorer(study) and "0 of 2" in page
    assert "IndexError: &lt;b&gt;off by one" in page
    study.save(tmp_path)
    assert pd.read_csv(tmp_path / "results.csv").arm[1] == f"'{hostile}"
    assert len([json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]) == 10
    assert r"\$x\textasciicircum \$" in (tmp_path / "table.tex").read_text()
    assert r"=\<script\>" in (tmp_path / "table.md").read_text()
    with pytest.raises(nb.NeurobenchError, match="every run failed.*off by one"):
        compare(tiny, ["brittle"], 1, tmp_path)


def test_a_signal_reaches_the_workers_which_save(tiny, tmp_path):
    settings = words(TINY | {"data.source": tiny.data.source, "train.steps": 10**6, "train.save_every": 10**6})
    job = command("run", "compare", *settings, "arms=gated", "seeds=3", "workers=1", "--out", tmp_path)
    with subprocess.Popen(job, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: any(path.stat().st_size for path in tmp_path.glob("*/metrics.jsonl")), process)
        process.send_signal(signal.SIGTERM)
        errors = process.communicate(timeout=60)[1]
    (run,) = [nb.Run(path) for path in tmp_path.glob("gated-*")]
    assert process.returncode == 143 and "Traceback" not in errors and run.status == "interrupted" and run.step > 0
    assert not (tmp_path / "trials.jsonl").exists()


def test_in_the_ablation_each_arm_is_one_switch_from_its_control(tiny, leaky):
    nb.register_bank("bare")(type("Bare", (ReLU2,), {}))
    arms, table = design(tiny, "ablation"), mechanisms()
    assert arms["bio"].config == tiny.override(BIO)
    assert not any(row.acts_in(arms["plain"].config) for row in table.values())
    for name, row in table.items():
        added = arms[f"plain + {name}"]
        assert row.acts_in(added.config) and added.config.override({row.switch: row.off}) == arms[added.control].config
        assert (f"bio - {name}" in arms) == row.acts_in(arms["bio"].config)
        assert f"bio - {name}" not in arms or not row.acts_in(arms[f"bio - {name}"].config)
    assert arms["plain + model.keep"].control == "plain + leaky" and arms["plain + bare"].control == "plain"


def test_a_saved_ablation_gives_the_same_verdicts_to_stats(tiny, tmp_path, leaky):
    study = compare(tiny, "ablation,keep", 2, tmp_path)
    study.save(tmp_path)
    assert study.controls == {"bio": "plain", "plain + leaky": "plain", "plain + model.keep": "plain + leaky"}
    pd.testing.assert_frame_equal(
        analyse(read_results(tmp_path / "results.csv"), metrics=["loss"]), study.differences()
    )


def test_rates_are_chosen_apart_from_the_reported_data_and_seeds(tiny, tmp_path, monkeypatch):
    seen, fit = [], trials.fit

    def watched(cfg, path, **options):
        seen.append((cfg.train.seed, options["corpus"]))
        return fit(cfg, path, **options)

    monkeypatch.setattr(trials, "fit", watched)
    arms = {"swept": {}, "own": {"train.lr": 1e-4}}
    study = compare(tiny, arms, 1, tmp_path, lrs=[1e-6, 1e-2, 1e30])
    assert study.results.lr.tolist() == [1e-2, 1e-4] and study.sweep.chosen.tolist() == [False, True, False]
    assert [(seed == 42, len(corpus.tokens) > nb.prepare(tiny).layout.split) for seed, corpus in seen] == [
        *[(False, False)] * 3,
        *[(True, True)] * 2,
    ]
    assert "end of the sweep" not in outcome.sweep(study)
    assert "end of the sweep" in outcome.sweep(compare(tiny, arms, 1, tmp_path, lrs=[1e-6, 1e-2])) and len(seen) == 5


def test_matching_by_flops_and_by_time(tiny, tmp_path):
    arms = {"same": {}, "deep": {"model.n_layers": 8}}
    same, deep = compare(tiny.override({"train.steps": 40}), arms, 1, tmp_path, match="flops").results.itertuples()
    assert deep.steps < same.steps == 40 and deep.flops == pytest.approx(same.flops, rel=0.05)
    same, deep = (timed := compare(tiny, arms, 1, tmp_path, match="time")).results.itertuples()
    own, slower = (row["scores"]["tokens_per_second"] for row in read_rows(tmp_path / "trials.jsonl")[2:4])
    assert (same.steps, deep.steps) == (12, max(1, round(12 * slower / own)))
    assert compare(tiny, arms, 1, tmp_path, match="time").results.equals(timed.results)


def test_no_arm_wins_among_overfitted_ones_and_the_budget_named_will_do(tiny, tmp_path):
    (tmp_path / "small.txt").write_text(Path(tiny.data.source).read_text()[:500])
    long = {"train.steps": 160, "train.batch_size": 16, "train.lr": 0.02, "train.eval_every": 1000}
    cfg = tiny.override(long | {"data.source": tmp_path / "small.txt", "data.val_fraction": 0.3, "model.n_layers": 1})
    study = compare(cfg, ["relu2", "selective"], 2, tmp_path / "study")
    assert study.differences().verdict.tolist() == ["withheld"] and "relu2 overfitted in 117" in outcome.summary(study)
    others = study.other_differences.set_index("metric").verdict
    assert others["accuracy"] == "withheld" != others["tokens_per_second"]
    steps = min(map(int, re.findall(r"train.steps=(\d+)", repr(study))))
    assert "no verdict" not in repr(compare(cfg.override({"train.steps": steps}), study.arms, 2, tmp_path / "study"))
    options = {"population": 4, "evaluations": 5, "gate": False, "seeds": 2, "extrapolate": 0.1, "workers": 0}
    search = nb.tune(cfg, {"train.beta1": (0.8, 0.9)}, tmp_path / "search", progress=False, **options)
    assert "no verdict, because winner overfitted" in repr(search)


def test_a_study_keeps_few_checkpoints_and_needs_none(tiny, tmp_path):
    study = compare(tiny, ["relu2", "selective"], 2, tmp_path)
    assert all(list(run.checkpoints) == [0, 12] for run in study.runs.values())
    for folder in tmp_path.glob("*/checkpoints"):
        shutil.rmtree(folder)
    again = compare(tiny, ["relu2", "selective"], 2, tmp_path)
    assert again.results.equals(study.results) and not list(tmp_path.glob("*/checkpoints"))
    assert study.verdicts()[0] in outcome.summary(again) and neurons.half_lives(again) is None
    kept = compare(tiny.override({"train.keep_checkpoints": "all"}), ["gated"], 1, tmp_path)
    assert list(kept.runs["gated", 42].checkpoints) == [0, 4, 8, 10, 12]


def test_a_study_is_of_its_own_steps_when_its_runs_are_trained_further(tiny, tmp_path):
    before = compare(tiny, ["relu2", "selective"], 2, tmp_path).results.drop(columns="run")
    unread = nb.Study.open(tmp_path)
    for seed in (42, 43):
        run = unread.runs["selective", seed]
        nb.train(run.config.override({"train.steps": 30}), run.path, progress=False)
    for study in (unread, nb.Study.open(tmp_path), compare(tiny, ["relu2", "selective"], 2, tmp_path)):
        assert study.results.drop(columns="run").equals(before) and study.curves.step.max() == 12


def test_a_failure_by_chance_gives_no_verdict_and_is_tried_again(tiny, tmp_path, monkeypatch):
    def once(function, when):
        def failing(*given, **options):
            if when(*given) and function not in failed:
                failed.append(function)
                raise RuntimeError("by chance")
            return function(*given, **options)

        return failing

    failed, options = [], {"lrs": [1e-6, 1e-2], "evaluate": {"include": "positions", "tokens": 256}}
    monkeypatch.setattr(trials, "fit", once(trials.fit, lambda cfg, *_: cfg.train.lr == 1e-2))
    monkeypatch.setattr(scores, "evaluate", once(scores.evaluate, lambda path: "gated" in path))
    first = compare(tiny, ["relu2", "gated"], 1, tmp_path, **options)
    assert "relu2's sweep of rates failed" in repr(first) and first.results.loss_within_context.isna().any()
    second = compare(tiny, ["relu2", "gated"], 1, tmp_path, **options)
    assert second.results.lr.tolist() == [1e-2] * 2 and second.results.loss_within_context.notna().all()
    assert "withheld" not in second.results


def test_no_rate_is_chosen_on_text_that_the_parent_learned(tiny, finished, tmp_path):
    with pytest.raises(nb.NeurobenchError, match="the parent learned all of the training text"):
        compare(finished.config.override({"train.init_from": finished}), {"on": {}}, 1, tmp_path, lrs=2)


def test_an_arm_of_nearly_its_controls_size_keeps_that_width(tiny):
    arms = design(tiny.override({"model.d_model": 64}), "ablation,learnable_kinetics,reversible")
    widths = {name: arm.config.model.d_hidden for name, arm in match_parameters(arms, nb.prepare(tiny)).items()}
    assert widths.pop("bio") < widths["plain"] and len(set(widths.values())) == 1


def test_evaluations_are_tested_where_both_arms_have_them(tiny, tmp_path):
    arms = {"experts": {"model.bank": "moe"}, "twin": {"model.bank": "moe"}, "dense": {}}
    study = compare(tiny, arms, 1, tmp_path, evaluate={"include": "experts", "tokens": 256})
    assert study.runs["twin", 42].path == study.runs["experts", 42].path and study.timing["runs"] == 2
    assert (
        study.results.expert_gini[0]
        == nb.evaluate(study.runs["twin", 42], include="experts", tokens=256)["expert_gini"]
    )
    tested = study.other_differences.groupby("metric").arm.agg(list)
    assert tested["expert_gini"] == ["twin"] and tested["accuracy"] == ["twin", "dense"]


def test_a_size_sweep_matches_and_tests_at_each_size(tiny, tmp_path):
    study = compare(
        tiny, ["relu2", "gated"], 2, tmp_path, sizes={"S": {"model.d_model": 8}, "L": {"model.d_model": 32}}
    )
    assert study.controls == {"gated @ S": "relu2 @ S", "gated @ L": "relu2 @ L"}
    sizes = study.results.groupby("size").parameters
    assert (sizes.max() / sizes.min() < 1.02).all()
    fitted = study.scaling()
    assert (
        (fitted.exponent_low < fitted.exponent).all()
        and (fitted.exponent > 0).all()
        and "<img" in outcome.scaling(study)
    )


@pytest.mark.parametrize(
    ("arms", "options", "message"),
    [
        ({}, {}, "arms must be"),
        ("{gated: {}}", {}, "not JSON"),
        ("ablation,barier", {}, "did you mean 'barrier'"),
        (["gated"], {"seeds": 0}, "seeds must be"),
        (["gated"], {"baseline": "x"}, "no arm named"),
        (["gated"], {"match": "size"}, "match must be"),
        (["gated"], {"lrs": 0.01}, "lrs must be"),
        (["gated"], {"sizes": [16, 15]}, "size '15'"),
        (["gated"], {"workers": -1}, "workers"),
        ({"a": {}, "wide": {"model.d_hidden": 512}}, {}, "wide and a are not matched in parameters.*match=false"),
        ({"a": {}, "wide": {"model.d_model": 64}}, {}, "no model.d_hidden gives arm 'wide'.*match=false"),
        ({"a": {}, "long": {"train.steps": 24}}, {"match": "flops"}, "not matched in flops"),
    ],
)
def test_bad_studies_are_refused_before_training(tiny, tmp_path, arms, options, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        compare(tiny, arms, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
