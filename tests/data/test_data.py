import bz2
import csv
import gzip
import io
import json
import lzma
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from helpers import reference_file
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench.config.sections import DataConfig
from neurobench.data.batches import TrainingBatches, held_out_batches
from neurobench.data.formats import read_records, text_pieces
from neurobench.data.sources import local_files
from neurobench.data.stories import WORDS
from neurobench.data.tokenizer import char_tokenizer

TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff"), max_size=40)
DOCUMENTS = [f'Café number {index}; "so" she said,\nand left.' for index in range(40)]


def read_file(path):
    return text_pieces(read_records([path], DataConfig()), DataConfig())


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
        assert [piece.text for piece in read_file(path)] == [text for text in texts if text.strip()]


@given(TEXT.filter(str.strip), st.sampled_from(["bpe", "byte"]), st.floats(0.05, 0.5))
def test_any_text_round_trips_and_its_held_out_bytes_are_counted(text, tokenizer, fraction):
    text = (text + "<|end|> 猫") * 300
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.txt").write_bytes(text.encode())
        cfg = config(folder, tokenizer=tokenizer, val_fraction=fraction)
        corpus = nb.prepare(cfg.override({"model.context": 1, "model.vocab_size": 270}))
    assert documents(corpus) == [text]
    held_out = corpus.tokenizer.decode(corpus.tokens[corpus.layout.split :].tolist())
    assert text.endswith(held_out) and len(held_out.encode()) == corpus.layout.held_out_bytes
    last_trained = corpus.tokenizer.backend.id_to_token(corpus.tokens[corpus.layout.split - 1])
    assert -6 - len(last_trained) < corpus.layout.held_out_bytes - fraction * len(text.encode()) < 6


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
    assert sorted(documents(nb.prepare(config(tmp_path / name)))) == sorted(DOCUMENTS)


def in_arrow(module, function):
    def written(rows):
        table = pytest.importorskip("pyarrow").Table.from_pylist(rows)
        getattr(pytest.importorskip(module), function)(table, buffer := io.BytesIO())
        return buffer.getvalue()

    return written


def through_arrow(codec):
    return lambda rows: pytest.importorskip("pyarrow").compress(as_lines(rows), codec, asbytes=True)


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_cells(rows):
    cells = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows]
    return as_csv([rows[0], *cells]).encode()


CONTAINERS = {
    "a.jl": as_lines,
    "a.jsonl.00": as_lines,
    "a.jsonl.gz": lambda rows: gzip.compress(as_lines(rows)),
    "c4.00000-of-01024.json.GZ": lambda rows: gzip.compress(as_lines(rows)),
    "shard.gz": lambda rows: gzip.compress(as_lines(rows)),
    "a.jsonl.bz2": lambda rows: bz2.compress(as_lines(rows)),
    "a.jsonl.xz": lambda rows: lzma.compress(as_lines(rows)),
    "a.jsonl.zst": through_arrow("zstd"),
    "a.jsonl.lz4": through_arrow("lz4"),
    "a.json": lambda rows: json.dumps(rows).encode(),
    "indented.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "a.csv.gz": lambda rows: gzip.compress(as_cells(rows)),
    "a.snappy.parquet": in_arrow("pyarrow.parquet", "write_table"),
    "a.arrow": in_arrow("pyarrow.feather", "write_feather"),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_corpus_and_a_readme_is_no_part_of_it(tmp_path, name):
    rows = [{"id": "7", "text": text} for text in DOCUMENTS]
    (plain := tmp_path / "plain.jsonl").write_bytes(as_lines(rows))
    (folder := tmp_path / "folder").mkdir()
    (folder / name).write_bytes(CONTAINERS[name](rows))
    for paper in ("README.md", "LICENSE.txt", "dataset_info.json"):
        (folder / paper).write_text("About the corpus.")
    sources = [plain, folder, folder / name, folder / "*"]
    assert len({nb.prepare(config(source)).fingerprint for source in sources}) == 1


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json", "a.snappy.parquet"])
def test_a_file_with_no_telling_name_is_known_by_its_start(tmp_path, name):
    (path := tmp_path / ("xaa.gz" if name.endswith("gz") else "xaa")).write_bytes(
        CONTAINERS[name]([{"text": "One"}] * 2)
    )
    assert [piece.text for piece in read_file(path)] == ["One", "One"]


SPELLINGS = {
    "messages": lambda asked, said: {
        "messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]
    },
    "sharegpt": lambda asked, said: {
        "conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": said}]
    },
    "alpaca": lambda asked, said: {"instruction": asked, "input": "", "output": said},
    "completion": lambda asked, said: {"prompt": asked, "completion": said},
}


@pytest.mark.parametrize("name", ["a.jsonl.gz", "indented.json", "a.csv.gz", "a.snappy.parquet", "a.arrow", "hf:"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_conversations_in_any_spelling_from_any_container(tmp_path, spelling, name):
    def prepared(spelling, name, prefix=""):
        (folder := tmp_path / f"{spelling} {name}").mkdir(exist_ok=True)
        rows = [SPELLINGS[spelling](f"Say {number}", str(number)) for number in range(12)]
        (folder / name).write_bytes(CONTAINERS[name](rows))
        return nb.prepare(config(f"{prefix}{folder}", tokenizer="byte").override({"model.context": 16}), progress=False)

    corpus = prepared(spelling, "a.snappy.parquet", name) if name == "hf:" else prepared(spelling, name)
    assert corpus.layout.conversations and corpus.fingerprint == prepared("messages", "a.jl").fingerprint


def test_a_json_array_is_read_an_item_at_a_time(tmp_path):
    texts = [f"{number} " + "long ] , words " * number for number in range(0, 9000, 300)]
    (tmp_path / "a.json").write_text(json.dumps([{"text": text} for text in texts]))
    assert "".join(piece.text for piece in read_file(tmp_path / "a.json")) == "".join(texts)


@given(
    st.lists(TEXT.map(str.strip).filter(bool), min_size=1, max_size=6),
    st.sampled_from(["", "\n"]),
    st.integers(4080, 4096),
)
def test_the_marker_separates_the_documents_of_a_text_file(texts, line_end, offset):
    texts = ["x" * offset, *texts]  # the first marker falls across two blocks
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.txt").write_bytes(
            "".join(f"{text}{line_end}<|endoftext|>{line_end}" for text in texts).encode()
        )
        pieces = read_file(Path(folder, "a.txt"))
        assert "".join("\0" * starts + text for text, starts in pieces).split("\0")[1:] == texts


def test_the_marker_stays_text_in_a_field(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(as_lines([{"text": "One <|endoftext|> two, three"}]))
    assert documents(nb.prepare(config(tmp_path, tokenizer="byte"))) == ["One <|endoftext|> two, three"]


@pytest.mark.parametrize("ids", [False, True])
@pytest.mark.parametrize(
    "texts",
    [['"Come in, he said.', "It was stuck.", 'It was 30" and "wide', "They left."], ['"Hello," she said.', "plain"]],
)
def test_quotes_in_a_plain_tsv_are_text(tmp_path, texts, ids):
    lines = [f"{number}\t{text}" if ids else text for number, text in enumerate(["text", *texts])]
    (tmp_path / "a.tsv").write_text("\n".join(lines) + "\n")
    assert [piece.text for piece in read_file(tmp_path / "a.tsv")] == texts


def test_linked_folders_are_read_once(tmp_path):
    for name in ("corpus/a.txt", "elsewhere/b.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(f"This is {name}")
    (tmp_path / "corpus/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "corpus")
    assert len(documents(nb.prepare(config(tmp_path / "corpus", tokenizer="byte")))) == 2


def test_a_folder_with_a_tasks_name_is_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("stories").mkdir()
    Path("stories/a.txt").write_text("My own story, at some length.")
    with pytest.raises(nb.NeurobenchError, match=r"write \./stories"):
        nb.prepare(config("stories"))
    for source in ("./stories", Path("stories")):
        assert documents(nb.prepare(config(source, tokenizer="byte"))) == ["My own story, at some length."]
    recall = nb.Config.load("quick", {"data.source": "recall", "data.documents": 20})
    nb.create_run(recall, "recall")
    assert nb.prepare(recall).layout.only_recalls


def test_plain_text_is_prepared_without_the_table_libraries(text_file):
    code = f"""import sys, neurobench as nb
nb.prepare(nb.Config.load("quick", {{"data.source": {str(text_file)!r}, "data.val_fraction": 0.123}}))
assert not {{"datasets", "pyarrow", "pandas", "huggingface_hub", "torch"}} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_folder_of_compressed_books_is_read_as_it_is():
    folder = reference_file("corpora/gutenberg")
    corpus = nb.prepare(config(folder, tokenizer="char"))
    assert np.sum(corpus.tokens == corpus.tokenizer.boundary) == len(list(folder.iterdir()))
    assert 0.05 < 1 - corpus.layout.split / len(corpus.tokens) < 0.15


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
    whole = nb.prepare(config(dataset / "sample-10BT"))
    assert sorted(documents(whole)) == sorted(DOCUMENTS)
    assert nb.prepare(config(f"hf:{dataset}", subset="sample-10BT")).fingerprint == whole.fingerprint
    capped = nb.prepare(config(f"hf:{dataset}", subset="sample-10BT", max_tokens=300))
    assert (len(capped.tokens), capped.layout.split) == (300, 271)
    assert all(any(text.startswith(read) for text in DOCUMENTS) for read in documents(capped))
    assert capped.layout.held_out_bytes == len(capped.tokenizer.decode(capped.tokens[271:].tolist()).encode())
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
    assert sorted(documents(nb.prepare(nb.Config.load(preset, {"model.context": 8})))) == sorted(DOCUMENTS)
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
        ("a.csv", b"id,kind,body\n1,photo,an otter\n2,text,a tale\n", "no column is named 'text'.*body"),
        ("a.csv", b"kind\nphoto\ntext\nphoto\n", "no column is named 'text'.*kind"),
        ("a.json", b'[{"text": "a"}, {"text": ', "a.json, item 2: not one JSON object"),
        ("a.json", b'[{"text": "a"}] [{"text": "b"}]', "has more after its JSON array"),
        ("a.txt.gz", gzip.compress(b"words " * 99)[:-12], "a.txt.gz: .*ended"),
        ("a.txt.gz", b"not gzip", "a.txt.gz: Not a gzipped file"),
        ("a.txt.xz", b"not xz at all", "a.txt.xz: "),
        ("a.txt.zst", b"not zstd", "a.txt.zst: "),
        ("a.zip", b"PK\3\4", "is an archive; unpack it"),
        ("a.arrow", b"not arrow", "a.arrow: "),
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


def test_data_that_is_only_named_like_a_readme_is_read(tmp_path):
    data = ["citation.jsonl", "license_plates.csv", "notice-001.txt"]
    for name in [*data, "README.en.md", "LICENSE-MIT", "NOTICE.txt"]:
        (tmp_path / name).write_text("text")
    assert [file.name for file in local_files(str(tmp_path))] == data
