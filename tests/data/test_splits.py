"""Held-out text was not trained on, by the run or by its parent."""

import json
import random
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench.data import sources as hub
from neurobench.data.messages import read_conversations
from neurobench.data.sources import SPLIT_WORDS, named_splits
from neurobench.experiments.workers.trials import tuning_corpus
from neurobench.trainer.loop import fit


def notes(kind, count):
    return [f"{kind} note number {number:04d}, and so on." for number in range(count)]


NOTES = {"train": notes("Old", 30), "validation": notes("New", 4), "test": notes("Secret", 4)}


def config(source, **data):
    small = {"model.context": 8, "model.d_model": 16, "train.steps": 2, "train.batch_size": 2}
    return nb.Config.load("quick", small | {"data": {"source": source, "tokenizer": "byte", **data}})


def child_of(parent, source, **data):
    return nb.Config.load("quick", {"train.init_from": parent, "data": {"source": source, **data}})


def write(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    path.write_text(lines if ".jsonl" in path.name else "<|endoftext|>".join(texts), encoding="utf-8")
    return path


def sides(corpus):
    """The training and the held-out documents."""

    def documents(tokens):
        parts = np.split(tokens, np.flatnonzero(tokens == corpus.tokenizer.boundary))
        return list(filter(None, (corpus.tokenizer.decode(part.tolist()) for part in parts)))

    return documents(corpus.tokens[: corpus.layout.split]), documents(corpus.tokens[corpus.layout.split :])


def prepared(source, **data):
    return sides(nb.prepare(config(source, **data), progress=False))


@pytest.mark.parametrize(
    "names",
    [
        "train.txt valid.txt test.txt",
        "Train.TXT Dev.TXT Test.TXT",
        "wiki.train.raw wiki.valid.raw wiki.test.raw",
        "training/a.txt val/a.txt testing/a.txt",
        "data/train-00000-of-00001.jsonl data/validation-00000-of-00001.jsonl data/test-00000-of-00001.jsonl",
        "train_a.jsonl dev_a.jsonl eval_a.jsonl",
        "corpus.txt corpus_val.txt testset.txt",
    ],
)
@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_the_splits_that_files_name_are_honoured(tmp_path, names, pattern):
    for name, texts in zip(names.split(), NOTES.values(), strict=True):
        write(tmp_path / name, texts)
    (tmp_path / "README.md").write_text("About the splits.")
    assert prepared(tmp_path / pattern) == (NOTES["train"], NOTES["validation"])


def test_the_words_for_splits_are_those_of_datasets():
    from datasets.data_files import SPLIT_KEYWORDS

    assert all({*words} <= {*SPLIT_WORDS[str(split)]} for split, words in SPLIT_KEYWORDS.items())


def test_a_title_is_no_split():
    books = list(map(Path, ["emma.txt", "the-great-train-robbery.txt", "a test of time.txt", "contest.txt", "kim.txt"]))
    assert named_splits(books) == {"train": books}


@pytest.mark.parametrize("layout", ["save_to_disk", "card", "hf:", "column"])
def test_the_splits_that_a_data_set_names_are_honoured(tmp_path, layout):
    import datasets

    if layout == "save_to_disk":
        parts = {split: datasets.Dataset.from_dict({"text": texts}) for split, texts in NOTES.items()}
        datasets.DatasetDict(parts).save_to_disk(tmp_path)
    elif layout == "column":
        rows = [json.dumps({"split": split, "text": text}) for split in reversed(NOTES) for text in NOTES[split]]
        (tmp_path / "all.jsonl").write_text("\n".join(rows))
    elif layout == "card":
        files = {
            split: write(tmp_path / f"{letter}.jsonl", NOTES[split]) for split, letter in zip(NOTES, "abc", strict=True)
        }
        listed = "".join(f"  - split: {split}\n    path: {file.name}\n" for split, file in files.items())
        (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files:\n{listed}---\n")
    else:
        for split, texts in NOTES.items():
            write(tmp_path / f"{split}.jsonl", texts)
    assert prepared(f"hf:{tmp_path}" if layout == "hf:" else tmp_path) == (NOTES["train"], NOTES["validation"])


def test_split_and_val_source_choose_and_a_test_split_is_never_trained_on(tmp_path):
    for split, texts in (NOTES | {"extra": notes("Extra", 5)}).items():
        write(tmp_path / "all" / f"{split}.txt", texts)
    folder, other = tmp_path / "all", write(tmp_path / "other.jsonl", [*notes("Other", 2), NOTES["train"][0]])
    assert prepared(folder) == (NOTES["train"], NOTES["validation"])
    assert prepared(folder, split="extra") == (notes("Extra", 5), NOTES["validation"])
    assert "".join(sum(prepared(folder, split="dev"), [])) == "".join(NOTES["validation"])
    assert prepared(folder, val_source=other) == (NOTES["train"][1:], [*notes("Other", 2), NOTES["train"][0]])
    assert prepared(folder / "extra.txt", val_source=folder)[1] == NOTES["validation"]
    for split, message in {"test": "never trained on", "trian": "did you mean 'train'"}.items():
        with pytest.raises(nb.NeurobenchError, match=message):
            prepared(folder, split=split)
    (folder / "validation.txt").unlink()
    assert sorted(sum(prepared(folder), [])) == NOTES["train"]


DOCUMENT = st.text("abcdé猫", min_size=8, max_size=60)


@given(st.lists(DOCUMENT, min_size=10, max_size=60, unique=True), st.floats(0.02, 0.5), st.randoms())
def test_the_split_ignores_order_and_copies_fall_together(texts, fraction, rng):
    mixed = texts + rng.choices(texts, k=len(texts))
    rng.shuffle(mixed)
    with tempfile.TemporaryDirectory() as folder:
        training, held_out = prepared(write(Path(folder, "a.jsonl"), texts), val_fraction=fraction)
        again = prepared(write(Path(folder, "b.txt"), mixed), val_fraction=fraction)
    assert training and held_out and sorted(training + held_out) == sorted(texts)
    assert (set(again[0]), set(again[1])) == (set(training), set(held_out)) and sum(map(len, again)) == len(mixed)
    assert abs(len("".join(held_out)) - fraction * len("".join(texts))) <= 60 or len(held_out[0]) < max(map(len, texts))


@pytest.mark.parametrize(("count", "cap"), [(200, None), (3000, None), (3000, 40_000)])
def test_a_corpus_sorted_by_source_is_held_out_from_all_of_it(tmp_path, count, cap):
    texts = notes("Law", count // 4) + notes("Sea", count - count // 4)
    training, held_out = prepared(write(tmp_path / "a.jsonl", texts), max_tokens=cap)
    assert {text[:3] for text in held_out[:-1]} == {"Law", "Sea"} and not set(training) & set(held_out)
    assert 0.08 < len(held_out) / len(training + held_out) < 0.12
    if not cap:
        assert set(prepared(write(tmp_path / "b.jsonl", texts[::-1] * 2))[1]) == set(held_out)


def test_tuning_holds_out_training_documents_from_all_of_the_corpus(tmp_path):
    corpus = nb.prepare(config(write(tmp_path / "a.jsonl", notes("Law", 150) * 2 + notes("Sea", 150))))
    training, held_out = sides(tuning_corpus(corpus, nb.Config.load("quick", {"model.context": 8})))
    assert sorted(training + held_out) == sorted(sides(corpus)[0]) and not set(training) & set(held_out)
    assert {text[:3] for text in held_out} == {"Law", "Sea"} and 0.07 < len(held_out) / len(training) < 0.18


def test_a_test_split_can_be_scored(tmp_path):
    for split, texts in NOTES.items():
        write(tmp_path / "all" / f"{split}.txt", texts)
    run = nb.create_run(config(tmp_path / "all", split="train"), tmp_path / "run")
    assert sides(run.corpus(tmp_path / "all", split="test")) == ([], NOTES["test"])
    assert len(sides(run.corpus(tmp_path / "all"))[1]) == sum(map(len, NOTES.values()))
    assert nb.evaluate(run, source=tmp_path / "all", split="test")["tokens"] == len("|".join(NOTES["test"]))


def test_a_second_copy_of_a_single_text_is_not_held_out(tmp_path):
    for name in ("book.txt", "book (copy).txt"):
        (tmp_path / name).write_text(text := " ".join(notes("Old", 30)))
    training, held_out = prepared(tmp_path)
    assert training[0] + held_out[0] == text and len(training + held_out) == 2


def test_no_held_out_story_is_a_training_one():
    training, held_out = sides(nb.prepare(nb.Config.load("quick")))
    assert not set(training) & set(held_out)


@pytest.fixture
def on_the_hub(tmp_path, monkeypatch):
    """A data set that stands in for one on the Hub, and counts what is asked of it."""
    import datasets
    import huggingface_hub
    import pyarrow.parquet

    for split, texts in (NOTES | {"train": notes("Old", 400)}).items():
        for shard in range(2):
            table = pyarrow.table({"text": texts[shard * len(texts) // 2 :][: len(texts) // 2]})
            pyarrow.parquet.write_table(table, tmp_path / f"{split}-{shard}.parquet", row_group_size=30)
    state = SimpleNamespace(name=f"owner/{tmp_path.name}", commit="a" * 40, loads=[], rows=[], fails_at=None)
    load, batches = datasets.load_dataset, datasets.IterableDataset.iter

    def local(name, subset, revision, streaming):
        state.loads.append(revision)
        return load(str(tmp_path), streaming=streaming)

    def counted(dataset, size):
        for batch in batches(dataset, size):
            if state.fails_at in batch["text"]:
                raise ConnectionError("the line dropped")
            state.rows += batch["text"]
            yield batch

    monkeypatch.setattr(hub, "_BATCH", 20)
    monkeypatch.setattr(datasets, "load_dataset", local)
    monkeypatch.setattr(datasets.IterableDataset, "iter", counted)
    monkeypatch.setattr(
        huggingface_hub.HfApi, "dataset_info", lambda _, name, revision: SimpleNamespace(sha=revision or state.commit)
    )
    return state


def test_a_hub_data_set_holds_out_its_validation_split_in_silence(on_the_hub, capfd):
    assert prepared(on_the_hub.name) == (notes("Old", 400), NOTES["validation"])
    assert capfd.readouterr().err == ""


def test_a_stream_is_fetched_once_resumes_and_keeps_its_revision(on_the_hub):
    cfg = config(on_the_hub.name, max_tokens=10**6, tokenizer="bpe")
    on_the_hub.fails_at = notes("Old", 400)[250]
    with pytest.raises(nb.NeurobenchError, match="run again .* the line dropped"):
        nb.prepare(cfg)
    on_the_hub.fails_at, on_the_hub.commit = None, "b" * 40
    corpus = nb.prepare(cfg)
    assert sides(corpus) == (notes("Old", 400), NOTES["validation"])
    assert sorted(on_the_hub.rows) == NOTES["validation"] + notes("Old", 400) + NOTES["test"]
    assert on_the_hub.loads == [corpus.layout.revision] * 2 == ["a" * 40] * 2
    for batch in (corpus.path.parents[1] / "streams").glob("*/0000003.parquet"):
        batch.write_bytes(batch.read_bytes()[:100])
    assert prepared(on_the_hub.name, max_tokens=10**6) == sides(corpus)


def test_a_run_records_its_revision_and_builds_its_corpus_again_from_it(on_the_hub, tmp_path_factory):
    run = nb.create_run(config(on_the_hub.name), tmp_path_factory.mktemp("run"))
    assert run.provenance["starts"][-1]["revision"] == "a" * 40
    shutil.rmtree(run.corpus().path.parents[1])
    on_the_hub.commit = "b" * 40
    assert run.corpus().layout.revision == on_the_hub.loads[-1] == "a" * 40


BOOK = " ".join(random.Random(0).choices(["otter", "heron", "reed", "mill", "weir", "eel"], k=1500))


@pytest.mark.parametrize("texts", [[BOOK], [BOOK[:150]], notes("Old", 100)], ids=["book", "page", "documents"])
def test_a_run_scores_nothing_that_an_ancestor_learned(tmp_path, texts):
    source = write(tmp_path / "a.jsonl", texts)
    parent = nb.create_run(config(source, tokenizer="bpe"), tmp_path / "parent")
    unseen = sides(parent.corpus())[1]
    assert nb.prepare(child_of(parent, source)).fingerprint == parent.corpus().fingerprint
    between = nb.create_run(
        child_of(parent, write(tmp_path / "b.txt", [" ".join(notes("New", 20))])), tmp_path / "between"
    )
    shutil.rmtree(parent.corpus().path)
    moved = source.rename(tmp_path / "moved.jsonl")
    assert sides(nb.prepare(child_of(parent, moved, val_fraction=0.5)))[1] == unseen
    shutil.rmtree(parent.path)
    run = nb.create_run(child_of(between, moved, val_fraction=0.5), tmp_path / "run")
    shutil.rmtree(between.path)
    shutil.rmtree(run.corpus().path.parent)
    assert sides(run.corpus())[1] == unseen
    assert run.corpus().layout.held_out_bytes == len("".join(unseen))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"source": "book.txt"}, {"source": "book.txt", "max_tokens": 1000}),
        ({"source": "book.txt", "val_source": "other.txt"}, {"source": "other.txt", "val_source": "book.txt"}),
        ({"source": "stories", "documents": 100}, {"source": "stories", "documents": 50}),
    ],
)
def test_a_run_with_nothing_new_to_score_is_refused(tmp_path, monkeypatch, theirs, ours):
    monkeypatch.chdir(tmp_path)
    write(Path("book.txt"), [BOOK]), write(Path("other.txt"), [BOOK[::-1]])
    parent = nb.create_run(config(**theirs), "parent")
    with pytest.raises(nb.NeurobenchError, match="the parent learned all of the held-out text"):
        nb.prepare(child_of(parent, **ours))


def rows_file(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("layout", ["odd first row", "second file", "beside a test file", "labels", "loaded labels"])
def test_a_split_column_counts_on_every_row(tmp_path, layout):
    import datasets

    rows = [{"text": text, "split": split} for split, texts in NOTES.items() for text in texts]
    source = tmp_path / "data"
    if layout == "odd first row":
        rows_file(source / "all.jsonl", [{"text": "Other.", "split": "unsupervised"}, *rows])
    elif layout == "second file":
        write(source / "a.jsonl", notes("Plain", 200))
        rows_file(source / "b.jsonl", rows)
    elif layout == "beside a test file":
        rows_file(source / "train.jsonl", rows)
        write(source / "test.jsonl", ["Another secret."])
    else:
        table = datasets.Dataset.from_list(rows).class_encode_column("split")
        table.save_to_disk(source) if layout == "labels" else table.to_parquet(source / "train.parquet")
    training, held_out = sides(nb.prepare(config(f"hf:{source}" if layout == "loaded labels" else source)))
    assert not {*NOTES["test"]} & {*training, *held_out} and not {*NOTES["validation"]} & {*training}
    assert {*NOTES["train"]} <= {*training, *held_out}


@pytest.mark.parametrize("name", ["test", "holdout", "held-out", "HeldOut"])
def test_neither_a_test_split_nor_a_copy_of_it_is_trained_on(tmp_path, name):
    write(tmp_path / "train.jsonl", NOTES["train"] + NOTES["test"][:2])
    write(tmp_path / f"{name}.jsonl", NOTES["test"])
    training, held_out = sides(nb.prepare(config(tmp_path)))
    assert sorted(training + held_out) == NOTES["train"]


def test_a_line_end_does_not_hide_what_a_parent_learned(tmp_path):
    parent = nb.train(config(source := write(tmp_path / "old.jsonl", NOTES["train"])), tmp_path / "run", progress=False)
    learned = sides(parent.corpus())[0]
    other = write(tmp_path / "other.jsonl", [f"{text}\n" for text in learned] + NOTES["validation"])
    assert sides(nb.prepare(child_of(parent, source, val_source=other)))[1] == NOTES["validation"]


def of_format_1(cfg, path):
    fit(cfg, path, False, nb.prepare(cfg, legacy=True))
    record = json.loads((path / "config.json").read_text())
    record.pop("asked_vocabulary", None)
    (path / "config.json").write_text(json.dumps(record))
    return nb.Run(path)


def test_a_child_of_format_1_scores_nothing_learned_where_documents_are_now_told_apart(tmp_path):
    texts = notes("Old", 400)
    parent = of_format_1(config(source := write(tmp_path / "marked.txt", texts)), tmp_path / "run")
    assert nb.prepare(child_of(parent, source)).fingerprint == parent.corpus().fingerprint
    held_out = sides(nb.prepare(child_of(parent, source, val_fraction=0.5)))[1]
    assert held_out and {*held_out} <= {*texts[360:]}


@pytest.mark.parametrize("make", [of_format_1, lambda cfg, path: nb.train(cfg, path, progress=False)])
def test_a_chat_run_with_a_full_vocabulary_goes_on_from_its_own_config(tmp_path, monkeypatch, make):
    turns = ([{"role": "user", "content": "Who?"}, {"role": "assistant", "content": text}] for text in notes("A", 50))
    cfg = config(rows_file(tmp_path / "chats.jsonl", turns), tokenizer="bpe")
    run = make(cfg.override({"model.vocab_size": 270, "model.context": 64}), tmp_path / "run")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty cache"))
    assert run.config.model.vocab_size == 274 and nb.evaluate(run, step=0)
    assert nb.train(nb.Config.load(run.path / "config.json", {"train.steps": 3}), run.path).step == 3
    assert nb.train(run.config.override({"train.steps": 4}), run.path).step == 4


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "Do.", "input": "This.", "context": "Here.", "output": "Done."}, "Do.\n\nThis.\n\nHere.Done."),
        ({"instruction": "Do.", "prompt": "This.", "output": "Done."}, "Do.\n\nThis.Done."),
        ({"instruction": "Do.", "prompt": "### Do.", "output": "Done."}, "Do.Done."),
        ({"messages": [{"role": "user", "content": "Do."}], "response": "Done."}, "Do.Done."),
    ],
)
def test_no_part_of_an_exchange_is_dropped(row, expected):
    (conversation,) = read_conversations([("row 1", row)], config("any").data)
    assert "".join(message.content for message in conversation.messages) == expected
