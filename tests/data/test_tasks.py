"""Tasks of one's own."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from helpers import TINY, cli, words
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench.data.batches import TrainingBatches, held_out_batches
from neurobench.kernels.loss import IGNORE
from neurobench.registry.names import tasks

PARITY = """
import neurobench as nb


@nb.register_task("parity")
def parity(rng, length: int = nb.setting(8, "Most bits", ge=1)):
    bits = rng.integers(2, size=rng.integers(length // 2, length + 1))
    return [*bits, "=", bits.sum() % 2], [False] * (len(bits) + 1) + [True]
"""


def config(source="parity", **more):
    return nb.Config.load("quick", TINY | {"data.source": source, "data.documents": 300} | more)


def load(folder, text=PARITY):
    (folder / "task.py").write_text(text)
    nb.load_plugin(folder / "task.py")


def documents(corpus, held_out):
    tokens = corpus.tokens[corpus.layout.split - 1 :] if held_out else corpus.tokens[: corpus.layout.split - 1]
    starts = np.flatnonzero(tokens == corpus.tokenizer.boundary)
    return [corpus.tokenizer.decode(part.tolist()) for part in np.split(tokens, starts[1:])]


@pytest.fixture
def run(tmp_path):
    load(tmp_path)
    return nb.train(config(), tmp_path / "run", progress=False)


@given(longest=st.integers(5, 12), spare=st.integers(0, 20), fraction=st.floats(0.05, 0.6), rows=st.integers(1, 5))
def test_every_answer_is_a_target_once_after_all_of_its_document_and_no_other(longest, spare, fraction, rows):
    made = {}

    @nb.register_task("echo")
    def echo(rng):
        symbols = [str(symbol) for symbol in rng.choice(["a", "B", "b", "10", "猫"], rng.integers(2, longest + 1))]
        marks = [False] + [symbol != "a" for symbol in symbols[1:-1]] + [True]
        made[" ".join(symbols)] = marks
        return symbols, marks

    more = {"model.context": longest + 1 + spare, "data.val_fraction": fraction, "train.batch_size": rows}
    corpus = nb.prepare(cfg := config("echo", **more))
    training, held_out = documents(corpus, False), documents(corpus, True)
    assert len(training + held_out) == 300 and {*training, *held_out} == {*made} and not {*training} & {*held_out}

    def questions(batches):
        for batch in batches:
            for ids, targets, reset in zip(batch.ids, batch.targets, batch.reset, strict=True):
                for place in (targets != IGNORE).nonzero()[:, 0].tolist():
                    start = int(reset[: place + 1].nonzero()[-1])
                    yield corpus.tokenizer.decode([*ids[start : place + 1].tolist(), int(targets[place])])

    def expected(texts):
        return sorted(" ".join(text.split()[: n + 1]) for text in texts for n in np.flatnonzero(made[text]))

    assert sorted(questions(held_out_batches(corpus, cfg))) == expected(held_out)
    epoch = TrainingBatches(corpus, cfg.override({"train.batch_size": 1}))
    assert sorted(questions(epoch[index] for index in range(len(epoch.starts)))) == expected(training)


def scores_alone(model, run, texts):
    """The loss and the accuracy on the last symbol, with each document in a pass of its own."""
    ids = [torch.tensor([run.encode(text)]) for text in texts]
    with torch.no_grad():
        log_probs = torch.stack([model(row[:, :-1])[0][0, -1] for row in ids]).log_softmax(1)
    answers = torch.stack([row[0, -1] for row in ids])
    loss = torch.nn.functional.nll_loss(log_probs, answers)
    return pytest.approx([float(loss), float((log_probs.argmax(1) == answers).float().mean())], abs=1e-5)


def test_scores_are_those_of_each_document_alone_at_any_length(run, caplog):
    held_out = documents(run.corpus(), True)
    assert [run.scores["loss"], run.scores["accuracy"]] == scores_alone(run.model(), run, held_out)
    assert run.scores["tokens"] == len(held_out) and run.metrics.val_accuracy.notna().sum() == 2
    assert run.generate("1 0 1 =", 1, temperature=0) in ("1 0 1 = 0", "1 0 1 = 1")

    longer = documents(run.corpus("parity", length=40), True)
    assert min(len(text.split()) for text in longer) > run.config.model.context
    scores = nb.evaluate(run, source="parity", length=40, include="positions,speed")
    assert [scores["loss"], scores["accuracy"]] == scores_alone(run.model(), run, longer)
    assert "window=43" in caplog.text and "loss_beyond_context" in scores
    assert nb.evaluate(run, source="parity", window=43, **{"data.length": "40"})["loss"] != scores["loss"]
    with pytest.raises(nb.NeurobenchError, match="length: is a setting of a source"):
        run.corpus(length=40)


@pytest.mark.parametrize("source", ["parity", "stories", "recall"])
def test_a_task_as_a_source_leaves_out_what_the_run_learned(source, tmp_path):
    load(tmp_path)
    run = nb.train(config(source, **{"model.context": 40, "train.steps": 2}), tmp_path / "run", progress=False)
    again = documents(run.corpus(source, documents=400), True)
    assert {*again} > {*documents(run.corpus(), True)} and not {*again} & {*documents(run.corpus(), False)}


def test_a_document_longer_than_the_context_is_refused(tmp_path):
    load(tmp_path)
    with pytest.raises(nb.NeurobenchError, match="task 'parity' has 17 tokens.*model.context=17"):
        nb.prepare(config(**{"data.length": 14}))
    run = nb.train(config(**{"model.positions": "learned", "train.steps": 2}), tmp_path / "run", progress=False)
    with pytest.raises(nb.NeurobenchError, match="task 'parity' has 43 tokens"):
        nb.evaluate(run, source="parity", length=40)
    with pytest.raises(nb.NeurobenchError, match="train.carry_state: cannot act"):
        nb.prepare(config(**{"train.carry_state": True}))


def test_global_generators_give_the_same_data_and_are_left_as_they_were():
    @nb.register_task("global")
    def drawn(rng):
        return [random.randrange(9), np.random.randint(9), torch.randint(9, ())], [0, 1, 1]

    def draws():
        return random.random(), np.random.rand(), float(torch.rand(()))

    fingerprints = set()
    for seed in (1, 2):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        undisturbed = draws()
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        fingerprints.add(nb.prepare(config("global", **{"train.seed": seed})).fingerprint)
        assert draws() == undisturbed
    assert len(fingerprints) == 1


def test_an_edit_gets_new_data_and_a_comment_does_not(run, tmp_path):
    load(tmp_path, PARITY.replace("    return", "    # a comment\n    return"))
    assert nb.prepare(config()).path == run.corpus().path
    assert nb.train(config(), run.path, progress=False).provenance == run.provenance
    load(tmp_path, PARITY.replace("[False] * (len(bits) + 1)", "[False] * len(bits) + [True]"))
    assert nb.prepare(config()).fingerprint != run.corpus().fingerprint
    with pytest.raises(nb.NeurobenchError, match="the data"):
        nb.train(config(), run.path, progress=False)


def test_a_run_opens_without_its_task(run):
    shutil.rmtree(run.corpus().path)
    sample = run.generate("1 0 =", 3, seed=0)
    del tasks["parity"]
    stored = nb.Run(run.path)
    assert stored.generate("1 0 =", 3, seed=0) == sample and nb.evaluate(stored) == run.scores
    assert nb.trace(stored, "1 0 =") and stored.config.override({"train.lr": 1}).data.length == 8
    for needs_data in (stored.corpus, lambda: stored.corpus("parity"), lambda: nb.train(stored.config, stored.path)):
        with pytest.raises(nb.NeurobenchError, match=r"task 'parity' is not registered.*--plugin .*plugin\.py"):
            needs_data()
    scored = cli("eval", run.path, "--source=parity", "length=10", "--json", "--plugin", run.path / "plugin.py")
    nb.load_plugin(run.path / "plugin.py")
    assert json.loads(scored.stdout) == pytest.approx(nb.evaluate(run, source="parity", length=10))


def test_a_child_keeps_the_ids_and_holds_out_nothing_that_was_learned(run, tmp_path):
    load(tmp_path, PARITY.replace('"parity"', '"marked"').replace('"="', 'rng.choice(["=", "!"])'))
    child = nb.train(
        config("marked", **{"data.tokenizer": "bpe"}).override({"train.init_from": run.path}),
        tmp_path / "child",
        progress=False,
    )
    assert child.tokenizer.extends(run.tokenizer) and child.encode("!")
    assert not {*documents(child.corpus(), True)} & {*documents(run.corpus(), False)}
    with pytest.raises(nb.NeurobenchError, match="needs tokens that"):
        run.corpus("marked")


def test_a_task_from_a_cell_reaches_other_processes(tmp_path):
    @nb.register_task("sum")
    def total(rng, base=5):
        terms = rng.integers(base, size=3)
        return [*terms, "=", terms.sum() % base], [0, 0, 0, 0, 1]

    cfg = config("sum", **{"model.dropout": 0.0})
    alone = nb.train(cfg, tmp_path / "alone", progress=False)
    shared = nb.train(cfg, tmp_path / "shared", processes=2, progress=False)
    assert shared.scores["loss"] == pytest.approx(alone.scores["loss"], abs=1e-4)
    arms = {"plain": {"model.bank": "swiglu"}, "stateful": {}}
    study = nb.compare(cfg, arms, seeds=2, out=tmp_path / "study", workers=1, progress=False)
    assert study.results.accuracy.between(0, 1).all()


def test_a_file_with_the_name_of_a_task_is_not_confused_with_it(tmp_path, text_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(text_file, "parity")
    load(tmp_path)
    with pytest.raises(nb.NeurobenchError, match=r"names a task and also text.*\./parity"):
        nb.prepare(config())
    assert not nb.prepare(config().override({"data.source": "./parity"})).layout.separate


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (lambda rng: None, "document 1 is None; return tokens, is_answer"),
        (lambda rng: ("1 0", [0, 1]), "gave str where a list belongs"),
        (lambda rng: ([1, 0], [0, 0]), "has no answer"),
        (lambda rng: ([], []), "has no answer"),
        (lambda rng: ([1, 0, 1], [0, 1]), "3 tokens and 2 values"),
        (lambda rng: ([1, 0], [0, 2]), "neither true nor false"),
        (lambda rng: ([1, 0], [1, 1]), "answer in first place"),
        (lambda rng: (["a b", 0], [0, 1]), "'a b'.*no space"),
        (lambda rng: (["a\n", 0], [0, 1]), "no space"),
        (lambda rng: ([0.5, 0], [0, 1]), "a string or an integer"),
        (lambda rng: (["<|endoftext|>", 0], [0, 1]), "tokenizer needs"),
        (lambda rng: (rng.integers(2, size=3), [0, 0, 1]), "only 8 distinct documents"),
        (lambda rng: (np.random.default_rng().integers(9, size=3), [0, 0, 1]), "other documents each time"),
    ],
)
def test_a_malformed_task_is_named(task, message):
    nb.register_task("bad")(task)
    with pytest.raises(nb.NeurobenchError, match=f"task 'bad'.*{message}"):
        nb.prepare(config("bad"))


def test_a_job_trains_on_a_task_and_another_scores_it_at_a_greater_length(tmp_path):
    (plugin := tmp_path / "task.py").write_text(PARITY)
    settings = words(TINY | {"data.source": "parity", "data.documents": 300, "data.length": 6})
    assert not cli("run", "train", *settings, f"plugin={plugin}", "--out", tmp_path / "job").returncode
    (config_file,) = (tmp_path / "job").rglob("config.json")
    run = nb.Run(config_file.parent)
    request = [f"run={run.path}", "source=parity", "length=20", "documents=50", f"plugin={run.path / 'plugin.py'}"]
    assert not cli("run", "evaluate", *request, "--out", tmp_path / "scores").returncode
    nb.load_plugin(plugin)
    stored = json.loads((tmp_path / "scores" / "evaluation.json").read_text())["scores"]
    assert stored["loss"] == pytest.approx(nb.evaluate(run, source="parity", length=20, documents=50)["loss"])
