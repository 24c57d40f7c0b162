import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import contents, words
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import neurobench as nb
from neurobench.cli.app import app
from neurobench.data.recall import needle_document
from neurobench.evaluation import retrieval
from neurobench.evaluation.scores import Evaluation
from neurobench.evaluation.settings import PARTS, EvaluationSettings
from neurobench.jobs.evaluate import EvaluateJob
from neurobench.jobs.runner import run_job

SHORT = {"max_length": 48, "trials": 2, "depths": 2}


@pytest.fixture(scope="module")
def finder(tmp_path_factory):
    """A run that has learned the needle task."""
    task = {"source": "needle", "pairs": 4, "symbols": 32, "documents": 4000}
    shape = {"context": 32, "d_model": 32, "n_layers": 1, "bank": "hebbian", "attention": "none"}
    cfg = nb.Config.load("quick", {"data": task, "model": shape, "train.steps": 200, "train.device": "cpu"})
    return nb.train(cfg, tmp_path_factory.mktemp("finder"), progress=False)


def next_token_scores(model, ids):
    """The log-probability of each token after the first, and the probability and truth of the first choice."""
    log_probs = model(ids[:, :-1])[0].detach().double().log_softmax(2)
    best = log_probs.max(2)
    return log_probs.gather(2, ids[:, 1:, None])[..., 0], best.values.exp(), best.indices == ids[:, 1:]


def held_out(run):
    corpus = run.corpus()
    return torch.tensor(corpus.tokens[corpus.layout.split - 1 :].tolist())


@given(st.integers(1, 7), st.integers(0, 30), st.booleans(), st.integers(0, 99))
def test_a_needle_document_hides_each_pair_once_and_asks_for_it(pairs, hay, random_filler, seed):
    ids, answers = needle_document(np.random.default_rng(seed), 4 * pairs + hay, pairs, 16, random_filler)
    haystack = ids[: -2 * pairs]
    places = np.flatnonzero((haystack > 0) & (haystack < 8))
    assert len(places) == len({*ids[answers]}) == pairs and answers[-1] == len(ids) - 1
    assert {*zip(ids[places], ids[places + 1], strict=True)} == {*zip(ids[answers - 1], ids[answers], strict=True)}


def test_the_needle_task_can_be_learned_and_is_then_scored_so(finder):
    scores = nb.evaluate(finder, include=["needle", "recall"], max_length=32, depths=3)
    assert min(scores[name] for name in ("recall_accuracy", "needle_accuracy", "associative_accuracy/4")) > 0.9
    assert scores["needle_chance"] == 0.25
    assert nb.evaluate(finder, source="recall")["recall_accuracy"] > 0.9


def test_a_model_that_ignores_the_key_scores_chance_at_every_length_and_depth(finder):
    evaluation = Evaluation(finder, trials=2)
    embedding = evaluation.model.embedding.weight.data
    embedding[1:16] = embedding[1].clone()
    needle, recall = evaluation.needle, evaluation.recall
    assert needle.length.max() == 8192 and len(needle) == 8 * 5
    assert (
        (needle.accuracy == 0.25).all() and (needle.exact <= 0.25).all() and (needle.loss >= math.log(4) - 1e-6).all()
    )
    assert recall.accuracy.tolist() == [1 / 2, 1 / 4, 1 / 8]
    assert needle.exact.max() > 0  # it does still answer with the needles' values


def test_haystacks_of_text_have_their_length_and_all_needles_at_their_depth(finished, monkeypatch):
    asked, ask = [], retrieval.ask
    monkeypatch.setattr(retrieval, "ask", lambda model, *batch: asked.append(batch) or ask(model, *batch))
    table = Evaluation(finished, max_length=100, depths=4, needles=3, trials=3).needle
    assert table.length.unique().tolist() == [50, 100]
    for cell, batch in zip(table.itertuples(), asked, strict=True):
        for haystack, keys, values in zip(*batch, strict=True):
            which, places = (haystack == keys[:, None]).nonzero().T
            assert len(haystack) + 1 == cell.length and which.tolist() == [0, 1, 2]
            assert torch.equal(haystack[places + 1], values) and len(values.unique()) == 3
            assert ((places - cell.depth * cell.length).abs() <= cell.length / 8 + 2).all()


def test_asking_from_state_is_the_same_as_reading_haystack_and_key_whole(finished):
    model, generator = finished.model(), torch.Generator().manual_seed(0)
    haystack, keys, values = torch.randint(20, (1, 1100), generator=generator), torch.tensor([3, 4]), [5, 6]
    logits = model(torch.cat([haystack.expand(2, -1), keys[:, None]], 1))[0][:, -1, values]
    loss = retrieval.ask(model, haystack, keys[None], torch.tensor([values]))[0, 1]
    assert loss.item() == pytest.approx(-logits.log_softmax(1).diag().mean().item(), rel=1e-4)


@pytest.mark.parametrize("window", [None, 40])
def test_loss_by_position_is_that_of_whole_sequences(finished, window):
    model = finished.model()
    model.window = window or model.window
    text = held_out(finished)
    pieces = [text[None, start : start + 41] for start in range(0, len(text) - 1, 40)]
    losses = pd.DataFrame([pd.Series(-next_token_scores(model, piece)[0][0].numpy()) for piece in pieces])
    evaluation = Evaluation(finished, include="positions", max_length=40, window=window)
    assert evaluation.positions.stop.tolist() == [1, 2, 4, 8, 16, 32, 40]
    for row in evaluation.positions.itertuples():
        assert row.loss == pytest.approx(np.nanmean(losses.iloc[:, row.start : row.stop]), rel=1e-5)
    assert evaluation.positions.error[0] == pytest.approx(losses[0].sem(), rel=1e-4)
    assert evaluation.scores()["loss_beyond_context"] == pytest.approx(np.nanmean(losses.iloc[:, 16:]), rel=1e-5)
    assert finished.shared().window == 16


def test_another_corpus_is_scored_whole_as_by_hand(finished, tmp_path):
    text = "Voilà, the 猫 ran"[:14]
    (tmp_path / "other.txt").write_text(text, encoding="utf-16")
    evaluation = Evaluation(finished, source=tmp_path / "other.txt", encoding="utf-16", include="none")
    ids = torch.tensor([[finished.tokenizer.boundary, *finished.tokenizer.encode(text)]])
    log_probs, confidence, correct = (part[0].numpy() for part in next_token_scores(finished.model(), ids))
    gaps, _ = np.histogram(confidence, 15, (0, 1), weights=confidence - correct)
    expected = {"loss": -log_probs.mean(), "perplexity": math.exp(-log_probs.mean()), "ece": abs(gaps).sum() / 14}
    expected["bits_per_byte"] = -log_probs.sum() / math.log(2) / len(text.encode())
    assert {name: evaluation.scores()[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert evaluation.calibration.tokens.tolist() == np.histogram(confidence, 15, (0, 1))[0].tolist()


def test_characters_new_to_the_tokenizer_are_reported(finished, tmp_path):
    (tmp_path / "other.txt").write_text("the ЖЖ ran", encoding="utf-8")
    assert nb.evaluate(finished, source=tmp_path / "other.txt")["unknown_fraction"] == 0.2


def test_a_capped_run_with_learned_positions_gets_every_part(tiny, text_file, tmp_path):
    cfg = tiny.override({"model.positions": "learned", "data.max_tokens": 500, "train.steps": 1})
    run = nb.train(cfg, tmp_path, progress=False)
    before = contents(tmp_path)
    scores = nb.evaluate(run, include="all", source=text_file, needles=2, depths=2, trials=2)
    assert scores["tokens"] == len(text_file.read_text(encoding="utf-8"))
    assert "needle_accuracy/16" in scores and not {"loss_beyond_context", "expert_gini"} & scores.keys()
    assert all(math.isfinite(value) for value in scores.values()) and contents(tmp_path) == before
    assert scores["state_bytes_per_token"] == 2 * 2 * 16 * 4
    assert scores["train_peak_memory_mb"] > scores["decode_peak_memory_mb"] > 4e-6 * nb.count_parameters(run.config)


def test_experts_are_scored_over_the_living_and_over_real_tokens(tiny, tmp_path):
    run = nb.train(tiny.override({"model.bank": "moe", "train.steps": 2}), tmp_path, progress=False)
    model, seen = run.model(), []
    with nb.tap(model, seen.append, names=["routing", "alive"], layers=[1]):
        for piece in held_out(run)[None, :-1].split(16, 1):
            model(piece)
    alive = next(signal.value for signal in seen if signal.name == "alive")
    weights = sum(signal.value.detach().sum((0, 1)) for signal in seen if signal.name == "routing")[alive].numpy()
    shares, evaluation = weights / weights.sum(), Evaluation(run, include="experts")
    layer = evaluation.experts.query("layer == 1")
    assert not alive.all() and layer.share.tolist() == pytest.approx(shares, abs=1e-5)
    assert layer.gini.iloc[0] == pytest.approx(abs(shares - shares[:, None]).sum() / (2 * len(shares)), abs=1e-5)
    assert {"expert_gini", "expert_dead_fraction"} <= evaluation.scores().keys()


def test_the_default_is_the_scores_on_file(finished, monkeypatch):
    monkeypatch.setattr(nb.Run, "corpus", None)
    assert nb.evaluate(finished.path) == finished.scores
    assert {"loss", "perplexity", "bits_per_byte", "ece"} <= finished.scores.keys()


@given(st.lists(st.sampled_from(PARTS), min_size=1), st.sampled_from([",", ", ", " "]))
def test_parts_are_read_however_they_are_typed(parts, separator):
    for typed in (parts, separator.join(parts).upper(), json.dumps(parts)):
        assert set(EvaluationSettings.of({"include": typed}).include) == set(parts)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "neadle"}, "include: input should be all, or any of"),
        ({"trials": 50}, "trials: cannot act here; include needle or recall"),
        ({"encoding": "cp1252"}, "encoding: cannot act here"),
        ({"include": "needle", "max_length": 10**9}, "max_length: input should be less"),
        ({"include": "needle", "max_length": 20}, "take 42 tokens, and the longest sequence has 20"),
        ({"include": "needle", "needles": 500}, "needles: 500 are too many"),
        ({"source": "no such file.txt"}, "no such file"),
        ({"step": 5}, "step 5"),
    ],
)
def test_a_bad_request_is_named(finished, options, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        nb.evaluate(finished, **options)


def test_the_command_prints_json_and_writes_a_report_in_which_names_stay_text(finished, text_file, tmp_path):
    other = tmp_path / "<img src=x>.txt"
    other.write_bytes(text_file.read_bytes()[:300])
    arguments = ["eval", finished.path, f"data.source={other}", "--include", "recall", "--out", tmp_path, "--json"]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert json.loads(result.stdout) == nb.evaluate(finished, source=other, include="recall")
    assert "&lt;img src=x&gt;" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_job_writes_every_part_and_overwrites_only_its_own_results(finished, tmp_path):
    parameters = {"run": str(finished.path), "out": str(tmp_path), **SHORT}
    CliRunner().invoke(app, ["run", "evaluate", *words(parameters)], catch_exceptions=False)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<img") == 4 and "Speed and memory" in page
    assert pd.read_csv(tmp_path / "needle.csv").length.max() == 48
    assert json.loads((tmp_path / "evaluation.json").read_text())["scores"]["loss"] == finished.scores["loss"]
    EvaluateJob.of(parameters).check()
    with pytest.raises(nb.NeurobenchError, match="has a report.html that is not this evaluation's"):
        run_job("evaluate", parameters | {"step": 0})


def test_layers_that_differ_are_each_scored_as_what_they_are(tiny, tmp_path):
    @nb.register_attention("average")
    class Average(nb.Attention):
        def forward(self, x, state, span):
            return self.recur(x.new_tensor(0.5), x, state, span)

    layers = {"model.n_layers": 4, "model.attention": "average,softmax", "model.bank": "swiglu,moe", "train.steps": 2}
    evaluation = Evaluation(nb.train(tiny.override(layers), tmp_path, progress=False), max_length=64, trials=2)
    found = evaluation.scores()
    assert evaluation.experts.groupby("layer").share.sum().to_dict() == pytest.approx({1: 1, 3: 1})
    assert found["state_bytes_per_token"] == 2 * 2 * 16 * 4  # a key and a value in each of two layers
    assert np.isfinite(list(found.values())).all()
