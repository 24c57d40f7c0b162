import numpy as np
import pandas as pd
import pytest
from helpers import PLUGIN, contents

import neurobench as nb
from neurobench.experiments.statistics import paired_differences
from neurobench.reports import neurons, outcome
from neurobench.trainer.learner import Learner


def test_arms_are_matched_paired_and_skipped_on_a_rerun(tiny, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(PLUGIN)
    nb.load_plugin(tmp_path / "mine.py")
    seen, learn = [], Learner.learn
    monkeypatch.setattr(
        Learner, "learn", lambda self, inputs: (seen.append(inputs["ids"].tolist()), learn(self, inputs))
    )
    arms = {
        "relu2": {"model.bank": "relu2"},
        "mine": {"model.bank": "leaky"},
        "bare": {"model.attention": "none", "model.dropout": 0.1},
    }
    study = nb.compare(tiny, arms, [3, 8], tmp_path / "out", progress=False)

    by_seed = np.array(seen).reshape(2, 3, -1)
    assert (by_seed == by_seed[:, :1]).all() and (by_seed[0] != by_seed[1]).any()
    assert study.results.parameters.max() / study.results.parameters.min() < 1.015
    assert "mine" in neurons.state_zeroed(study) and neurons.half_lives(study)

    before = contents(tmp_path / "out")
    again = nb.compare(tiny, arms, [3, 8], tmp_path / "out")
    assert len(seen) == 72 and contents(tmp_path / "out") == before and again.verdicts() == study.verdicts()


def test_a_diverged_arm_is_reported_and_names_stay_text(tiny, tmp_path):
    hostile = "=<script>$x^$/.."
    study = nb.compare(
        tiny, {"_plain": {}, hostile: {"train.lr": 1e30}, "narrow": {"model.d_hidden": 3}}, 2, tmp_path, progress=False
    )
    assert study.differences().verdict[0] == "diverged" and study.results.d_hidden.tolist()[:3] == [64, 64, 3]
    assert all(run.path.parent == tmp_path for run in study.runs.values())
    parts = [
        outcome.summary,
        outcome.differences,
        outcome.loss_curves,
        outcome.details,
        neurons.half_lives,
        neurons.samples,
    ]
    page = "".join(part(study) for part in parts)
    assert "&lt;script&gt;" in page and "<script>" not in page + neurons.explorer(study) and "0 of 2" in page
    study.save(tmp_path / "results.csv")
    assert pd.read_csv(tmp_path / "results.csv").arm[1] == f"'{hostile}"


def test_with_no_true_effect_about_one_study_in_twenty_finds_any(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # statsmodels collects garbage in every Holm correction
    rng, table = (
        np.random.default_rng(0),
        pd.DataFrame({"arm": np.repeat(list("abcd"), 3), "seed": np.tile(range(3), 4)}),
    )
    found = [
        (paired_differences(table.assign(loss=rng.normal(size=12)), "a").verdict != "inconclusive").any()
        for _ in range(400)
    ]
    assert 0.015 < np.mean(found) < 0.075


@pytest.mark.parametrize(
    ("arms", "options", "message"),
    [
        ({}, {}, "arms must be"),
        (["gated"], {"seeds": 0}, "seeds must be"),
        (["gated"], {"baseline": "x"}, "no arm named"),
    ],
)
def test_bad_studies_are_refused_before_training(tiny, tmp_path, arms, options, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        nb.compare(tiny, arms, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
