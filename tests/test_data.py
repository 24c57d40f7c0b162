import csv
import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench.config.data import DataConfig
from neurobench.data.batches import TrainingBatches, held_out_batches
from neurobench.data.formats import read_file
from neurobench.data.stories import WORDS
from neurobench.data.tokenizer import char_tokenizer

TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff"), max_size=40)
DOCUMENTS = [f'Café number {index}; "so" she said,\nand left.' for index in range(40)]


def config(source, **data):
    return nb.Config.load("quick", {"model.context": 8, "data": {"source": source, **data}})


def as_csv(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    return buffer.getvalue()


def documents(corpus):
    parts = np.split(corpus.tokens, np.flatnonzero(corpus.tokens == corpus.tokenizer.boundary)[1:])
    return [corpus.tokenizer.decode(part.tolist()) for part in parts]


@given(st.lists(TEXT, max_size=5), st.sampled_from(["jsonl", ",", ";", "\t"]), st.booleans(), st.booleans())
def test_tables_give_back_their_documents(texts, kind, mark, ascii_only):
    if kind == "jsonl":
        content = "\r\n".join(json.dumps({"id": 1, "text": text}, ensure_ascii=ascii_only) for text in texts)
    else:
        content = as_csv([["id", "Text"], *enumerate(texts)], delimiter=kind)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.jsonl" if kind == "jsonl" else "a.csv")
        path.write_bytes(("\ufeff" * mark + content).encode())
        assert [piece.text for piece in read_file(path, DataConfig())] == [text for text in texts if text.strip()]


@given(TEXT.filter(str.strip), st.sampled_from(["bpe", "byte"]), st.floats(0.05, 0.5))
def test_any_text_round_trips_and_its_held_out_bytes_are_counted(text, tokenizer, fraction):
    text = (text + "<|endoftext|> 猫") * 300
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.txt").write_bytes(text.encode())
        cfg = config(folder, tokenizer=tokenizer, val_fraction=fraction)
        corpus = nb.prepare(cfg.override({"model.context": 1, "model.vocab_size": 270}))
    assert documents(corpus) == [text]
    held_out = corpus.tokenizer.decode(corpus.tokens[corpus.layout.split :].tolist())
    assert text.endswith(held_out) and len(held_out.encode()) == corpus.layout.held_out_bytes
    assert abs(corpus.layout.held_out_bytes - fraction * len(text.encode())) < 6


SAVED = {
    "clean.csv": as_csv([["text"], *zip(DOCUMENTS, strict=True)], lineterminator="\n"),
    "excel.CSV": "\ufeff"
    + as_csv([["Stories", "", ""], [], ["ID", " TEXT ", ""], [], *enumerate(DOCUMENTS), ["", ""]], delimiter=";"),
    "hint.csv": "sep=;\r\n" + as_csv([["id", "text"], *enumerate(DOCUMENTS)], delimiter=";"),
    "tabs.tsv": as_csv([["id", "text"], *enumerate(DOCUMENTS)], delimiter="\t"),
    "lines.jsonl": "\ufeff" + "".join(json.dumps({"Text": text}) + "\r\n\r\n" for text in [*DOCUMENTS, None, " "]),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert documents(nb.prepare(config(tmp_path / name))) == DOCUMENTS


def test_a_text_file_is_the_same_with_a_mark_crlf_or_a_named_encoding(tmp_path):
    text, fingerprints = "\n".join(DOCUMENTS), set()
    for encoding, given_as, newline in [
        ("utf-8", "utf-8", "\n"),
        ("utf-8-sig", "utf8", "\r\n"),
        ("cp1252", "cp1252", "\r"),
        ("utf-16", "utf-16", "\r\n"),
    ]:
        (tmp_path / "a [1].txt").write_text(text, encoding, newline=newline)
        fingerprints.add(nb.prepare(config(tmp_path / "a [1].txt", encoding=given_as)).fingerprint)
    assert len(fingerprints) == 1


def test_folders_and_globs_are_read_in_order(tmp_path, caplog):
    for name in ("b/2.txt", "a.md", "b/1.txt", ".git/x.txt", "photo.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"This is {name}")
    assert documents(nb.prepare(config(tmp_path, tokenizer="byte"))) == [
        "This is a.md",
        "This is b/1.txt",
        "This is b/2.txt",
    ]
    assert "left out its .png files" in caplog.text
    assert len(documents(nb.prepare(config(tmp_path / "**/*.txt", tokenizer="byte")))) == 2


@pytest.fixture
def dataset(tmp_path):
    """A local dataset laid out as FineWeb-Edu is: Parquet shards, and subsets named in its card."""
    parquet, pyarrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    card = "---\nconfigs:\n"
    for subset, texts in {"default": ["Something else entirely."] * 9, "sample-10BT": DOCUMENTS}.items():
        (tmp_path / subset).mkdir()
        for shard, part in enumerate([texts[:5], texts[5:]]):
            parquet.write_table(pyarrow.table({"url": part, "text": part}), tmp_path / subset / f"{shard}.parquet")
        card += f"- config_name: {subset}\n  data_files:\n  - split: train\n    path: {subset}/*\n"
    (tmp_path / "README.md").write_text(card + "---\n")
    return tmp_path


def test_parquet_and_datasets_with_a_subset_and_a_cap(dataset):
    assert documents(nb.prepare(config(dataset / "sample-10BT"))) == DOCUMENTS
    assert documents(nb.prepare(config(f"hf:{dataset}", subset="sample-10BT"))) == DOCUMENTS
    capped = nb.prepare(config(f"hf:{dataset}", subset="sample-10BT", max_tokens=300))
    assert (len(capped.tokens), capped.layout.split) == (300, 270)
    assert documents(capped)[:-1] == DOCUMENTS[: len(documents(capped)) - 1]
    assert capped.layout.held_out_bytes == len(capped.tokenizer.decode(capped.tokens[270:].tolist()).encode())
    with pytest.raises(nb.NeurobenchError, match="sample-1BT"):
        nb.prepare(config(f"hf:{dataset}", subset="sample-1BT"))


@pytest.mark.parametrize(
    ("preset", "name", "subset", "streamed"),
    [("squishy", "roneneldan/TinyStories", None, False), ("large", "HuggingFaceFW/fineweb-edu", "sample-10BT", True)],
)
def test_presets_ask_datasets_for_their_corpus(dataset, monkeypatch, preset, name, subset, streamed):
    import datasets

    load, asked = datasets.load_dataset, set()

    def local(path, config_name, **options):
        asked.add((path, config_name, options["streaming"]))
        return load(str(dataset), "sample-10BT", **options)

    monkeypatch.setattr(datasets, "load_dataset", local)
    assert documents(nb.prepare(nb.Config.load(preset, {"model.context": 8}))) == DOCUMENTS
    assert asked == {(name, subset, streamed)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b" \r\n\r\n", "is empty"),
        ("a.txt", b"short", "too short"),
        ("a.txt", "café au lait".encode("cp1252"), "a.txt: cannot be decoded.*data.encoding"),
        ("a.txt", "no mark".encode("utf-16-le"), "NUL characters"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b"', "a.jsonl, line 2: not one JSON object"),
        ("a.jsonl", b'{"body": "a"}', "line 1: no column is named 'text'.*body"),
        ("a.jsonl", b'{"text": ["a"]}', "holds list, not text"),
        ("a.jsonl", b'{"text": "half \\ud83d of an emoji"}', "line 1: .*surrogate"),
        ("a.csv", b"id,text\n1,one, two\n", "a.csv, line 2: 3 cells under a header of 2"),
        ("a.csv", b'id,text\n1,"never closed\n2,b\n', "check its quotes"),
        ("a.csv", b"id;body\n1;a\n", "no column is named 'text'.*body"),
        ("a.parquet", b"not parquet", "a.parquet: .*[Pp]arquet"),
    ],
)
def test_bad_files_are_named_and_leave_no_cache(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    for _ in range(2):
        with pytest.raises(nb.NeurobenchError, match=message):
            nb.prepare(config(tmp_path / name))


@pytest.mark.parametrize("source", ["absent.txt", "data/absent.txt", "absent/*.csv"])
def test_a_missing_file_is_not_taken_for_a_dataset(source):
    with pytest.raises(nb.NeurobenchError, match="no such file"):
        nb.prepare(config(source))


def test_the_cache_follows_content_and_a_rebuild_is_identical(tmp_path, text_file):
    path = Path(shutil.copy(text_file, tmp_path))
    first = nb.prepare(config(path))
    assert first.path == nb.prepare(config(text_file)).path
    shutil.rmtree(first.path)
    assert nb.prepare(config(path)).fingerprint == first.fingerprint
    path.write_text(path.read_text().replace("a", "e"))
    assert nb.prepare(config(path)).fingerprint != first.fingerprint


@pytest.mark.parametrize("tokenizer", ["bpe", "char"])
def test_the_tokenizer_never_sees_held_out_text(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("the cat sat. " * 700 + "QQQQ " * 200)
    vocabulary = nb.prepare(config(tmp_path, tokenizer=tokenizer)).tokenizer.backend.get_vocab()
    assert "c" in vocabulary and ("QQ" if tokenizer == "bpe" else "Q") not in vocabulary


def test_own_tokenizer_with_ids_past_16_bits(tmp_path):
    def prepared(size):
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": size - 1 - i for i in range(size)}, "w0"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        backend.enable_truncation(4)
        backend.save(str(tmp_path / "tokenizer.json"))
        return nb.prepare(config(tmp_path / "a.txt", tokenizer=tmp_path / "tokenizer.json"))

    (tmp_path / "a.txt").write_text("w1 w2 " * 50)
    assert prepared(70_000).tokens[:9].tolist() == [70_000, *[69_998, 69_997] * 4]
    assert prepared(100).tokens[1] == 98


@given(st.integers(1, 70), st.integers(1, 9), st.booleans(), st.booleans())
def test_each_held_out_token_counts_once_and_none_is_trained_on(text_file, context, rows, carry, stories):
    data = {"data.documents": 30} if stories else {"data.source": text_file}
    cfg = nb.Config.load(
        "quick", {"model.context": context, "train.batch_size": rows, "train.carry_state": carry, **data}
    )
    corpus = nb.prepare(cfg)
    places = torch.cat([batch.places[batch.targets != -100] for batch in held_out_batches(corpus, cfg)])
    assert sorted(places.tolist()) == list(range(corpus.layout.split, len(corpus.tokens)))
    batches = TrainingBatches(corpus, cfg)
    for index in range(0, 600, 7):
        batch = batches[index]
        assert batch.places.min() > 0 and batch.places.max() < corpus.layout.split
        assert np.array_equal(corpus.tokens[batch.places.numpy()], batch.targets)


@pytest.mark.parametrize("tokenizer", ["bpe", "char", "byte"])
def test_stories_label_the_token_that_settles_each_recall(tokenizer):
    corpus = nb.prepare(config("stories", tokenizer=tokenizer, documents=200))
    places = np.flatnonzero(corpus.labels["recall"] >= 0)
    for place, token in zip(places, corpus.tokenizer.labels(corpus.tokens[places].tolist()), strict=True):
        kind = list(WORDS)[corpus.labels["recall"][place]]
        known_before = corpus.labels["weather" if kind == "gear" else kind][place - 1]
        assert token.strip()[0] == WORDS[kind][known_before][0]
    assert len(places) > 600


def test_recall_counts_only_the_answers():
    cfg = nb.Config.load("quick", {"data.source": "recall", "data.documents": 50, "data.random_filler": True})
    batch = TrainingBatches(nb.prepare(cfg), cfg)[0]
    for ids, targets in zip(batch.ids, batch.targets, strict=True):
        assert dict(zip(ids[targets >= 0].tolist(), targets[targets >= 0].tolist(), strict=True)) == dict(
            ids[1:17].view(8, 2).tolist()
        )


@given(st.lists(TEXT | st.just("<|endoftext|><|unknown|>")), TEXT)
def test_characters_that_are_looked_up_get_the_librarys_ids(texts, seen):
    tokenizer = char_tokenizer([seen, "<|>"])
    ids, lengths = tokenizer.encode_many(texts)
    expected = [tokenizer.backend.encode(text).ids for text in texts]
    assert ids.tolist() == sum(expected, []) and lengths.tolist() == list(map(len, expected))
