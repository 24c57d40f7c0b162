"""What each format version stored opens whole, and trains on."""

import json
import shutil

import pytest
from helpers import ROOT, assert_same_bits, contents

import neurobench as nb
from neurobench.neurons.feedforward import ReLU2

STUDIED = {"model.d_model": 8, "model.n_layers": 1, "model.context": 16, "data.tokenizer": "char", "data.documents": 20}
STUDIED |= {"train.steps": 5, "train.batch_size": 2, "train.warmup": 1, "train.device": "cpu"}


def stored(kind):
    return pytest.mark.parametrize("source", sorted((ROOT / "tests" / kind).iterdir()), ids=lambda path: path.name)


@stored("stored")
def test_a_stored_run_opens_and_trains_on(source, tmp_path):
    run = nb.Run(shutil.copytree(source, tmp_path / "run"))
    scores = run.scores
    assert run.status == "finished" and len(run.metrics) == 1 and run.generate("Ada", 3)
    assert nb.evaluate(run)["tokens"] == scores["tokens"] and nb.train(run.config, run.path).scores == scores
    longer = run.config.override({"train.steps": 5})
    assert longer.train.decay_steps == 5 and nb.train(longer, run.path).step == 5
    assert nb.Run(run.path / "earlier/3-steps").scores == scores


@stored("studies")
def test_a_stored_study_opens_and_takes_more_seeds(source, tmp_path):
    study = nb.Study.open(folder := shutil.copytree(source, tmp_path / "study"))
    assert list(study.results.status) == ["finished"] * 4 and study.differences().pairs.tolist() == [2]
    for run in study.runs.values():
        assert nb.evaluate(run) == pytest.approx(run.scores, rel=1e-4)
    before = {path: content for run in study.runs.values() for path, content in contents(run.path).items()}
    more = nb.compare(nb.Config.load("quick", STUDIED), study.arms, 3, folder, workers=0, progress=False)
    assert more.differences().pairs.tolist() == [3] and before.items() <= contents(folder).items()


@stored("searches")
def test_a_stored_search_opens_and_takes_a_larger_budget(source, tmp_path):
    search = nb.Search(shutil.copytree(source, tmp_path / "search"))
    before, options = search.generations["stage1"], search.record["options"] | {"evaluations": 10}
    space = {key: (bounds.low, bounds.high, bounds.log) for key, bounds in search.stages["stage1"].items()}
    further = nb.tune(search.defaults, space, search.path, progress=False, **options)
    assert further.generations["stage1"][:-1] == before and further.differences().pairs.tolist() == [2]


@pytest.fixture
def first_format(tmp_path):
    return nb.Study.open(shutil.copytree(ROOT / "tests/studies/format-1", tmp_path / "study"))


def test_the_command_that_began_a_run_of_format_1_goes_on_with_its_cosine(first_format, tmp_path):
    run = first_format.runs["selective", 42]
    scores = run.scores
    shutil.rmtree(run.checkpoints[5])
    assert nb.train(nb.Config.load("quick", STUDIED), run.path).scores == pytest.approx(scores, rel=1e-4)
    longer = nb.Config.load("quick", STUDIED | {"train.steps": 9})
    nb.train(longer, run.path)
    fresh = nb.train(longer.override({"train.schedule": "cosine"}), tmp_path / "fresh")
    assert nb.train(longer, run.path).scores == pytest.approx(fresh.scores, rel=1e-4)
    assert_same_bits(nb.train(run.config.override({"train.seed": 42}), tmp_path / "again"), fresh)
    assert nb.Study.open(run.path.parent).results.loss[1] == pytest.approx(scores["loss"], rel=1e-4)


def test_a_run_of_format_1_is_not_reused_under_edited_code(first_format, monkeypatch):
    run, forward = first_format.runs["relu2", 42], ReLU2.forward
    monkeypatch.setattr(ReLU2, "forward", lambda self, x, *rest: forward(self, 3 * x, *rest))
    for use in (lambda: nb.evaluate(run), lambda: nb.train(run.config, run.path)):
        with pytest.raises(nb.NeurobenchError, match="the model's code was edited"):
            use()


@pytest.mark.parametrize(
    ("change", "reason"), [({"parameters": 9999}, "not matched in parameters"), ({"steps": 2}, "trained further")]
)
def test_a_study_of_format_1_gives_no_verdict_that_does_not_hold(first_format, change, reason):
    file = first_format.runs["relu2", 42].path.parent / "study.json"
    record = json.loads(file.read_text())
    record["design"]["selective"] |= change
    file.write_text(json.dumps(record))
    assert reason in repr(nb.Study.open(file.parent))


def test_the_best_config_of_format_1_is_derived_again():
    folder = ROOT / "tests/searches/format-1"
    for cfg in (nb.Config.load(folder / "best_config.json"), nb.Search(folder).config):
        longer = cfg.override({"train.steps": 99, "model.d_model": 16})
        assert (longer.train.schedule, longer.train.decay_steps, longer.model.d_hidden) == ("cosine", 99, 64)
