"""What neurobench 0.1.0 stored keeps the tokens and the split that it had. That release wrote `stored_text`."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT

import neurobench as nb

STORED = ROOT / "tests/stored_text"
COMMAND = {"data.source": "documents.jsonl", "data.tokenizer": "char", "train.steps": 3, "train.batch_size": 2}
COMMAND |= {"model": {"d_model": 8, "n_layers": 1, "d_hidden": 8, "context": 8}, "train.device": "cpu"}


@pytest.fixture(autouse=True)
def in_a_copy_with_no_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("case", json.loads((STORED / "corpora.json").read_text()), ids=lambda case: case["name"][:6])
def test_the_rules_of_format_1_give_its_corpus(case):
    corpus = nb.prepare(nb.Config.load("quick", case["settings"]), legacy=True)
    assert (corpus.path.name, corpus.fingerprint) == (case["name"], case["fingerprint"])
    assert corpus.layout.held_out_bytes == case["held_out_bytes"]


def test_a_stored_run_is_scored_and_trained_on_with_its_own_split(tmp_path):
    cfg, run = nb.Config.load("quick", COMMAND), nb.Run("run")
    fingerprint, loss = run.provenance["data_fingerprint"], run.scores["loss"]
    assert run.corpus().fingerprint == fingerprint != nb.prepare(cfg).fingerprint
    assert nb.evaluate(run, score_tokens=10**6)["loss"] == pytest.approx(loss, abs=1e-5)
    assert nb.train(cfg, "run", progress=False).scores["loss"] == loss
    for steps in (5, 7):
        shutil.rmtree(tmp_path / "cache")
        run = nb.train(cfg.override({"train.steps": steps}), "run", progress=False)
        assert (run.status, run.step, run.corpus().fingerprint) == ("finished", steps, fingerprint)
    assert nb.create_run(run.config, "new").corpus().fingerprint == nb.prepare(cfg).fingerprint


def test_a_child_of_a_stored_run_scores_nothing_that_it_learned():
    parent = nb.Run("run").corpus()
    learned = parent.tokenizer.decode(parent.tokens[: parent.layout.split].tolist())
    data = {"source": "documents.jsonl", "val_fraction": 0.6}
    child = nb.prepare(nb.Config.load("quick", {"train.init_from": "run", "data": data}))
    held_out = child.tokenizer.decode(child.tokens[child.layout.split :].tolist()).split(".")[:-1]
    assert held_out and not any(f".{text}." in f".{learned}" for text in held_out)


def test_a_stored_search_is_taken_further_on_its_own_split():
    stored = nb.Search("search")
    before, fingerprint = stored.generations["stage1"], stored.record["sources"]["data"]
    space = {"train.lr": (1e-3, 0.1, "log"), "model.half_life_max": (2, 64)}
    options = stored.record["options"] | {"evaluations": 10}
    search = nb.tune(nb.Config.load("quick", COMMAND), space, "search", progress=False, **options)
    assert search.generations["stage1"][:-1] == before
    assert {nb.Run(run).provenance["data_fingerprint"] for run in Path("search").glob("*-seed*")} == {fingerprint}
