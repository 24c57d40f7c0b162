"""A cached corpus is whole, or is built again."""

import json
import os

import numpy as np
import pytest

import neurobench as nb
from neurobench.data import corpus as corpus_module
from neurobench.data.cache import reopen

DAMAGE = {
    "missing": lambda file: file.unlink(),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "end zeroed": lambda file: file.write_bytes(file.read_bytes()[:-200] + bytes(200)),
}
OPENERS = {"prepare": lambda name, cfg: nb.prepare(cfg), "reopen": reopen}


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["tokens.bin", "recall.npy", "tokenizer.json", "corpus.json"])
def test_a_damaged_file_is_built_again_in_the_same_call(name, damage, opener):
    cfg = nb.Config.load("quick", {"data.source": "recall", "data.documents": 20})
    first = nb.prepare(cfg)
    tokens, recall = first.tokens.copy(), np.array(first.labels["recall"])
    DAMAGE[damage](first.path / name)
    again = OPENERS[opener](first.path.name, cfg)
    assert np.array_equal(again.tokens, tokens) and np.array_equal(again.labels["recall"], recall)
    assert (again.fingerprint, again.tokenizer.to_json()) == (first.fingerprint, first.tokenizer.to_json())


def test_a_large_file_is_read_through_only_after_its_time_changed(tiny, monkeypatch):
    corpus, read, digest = nb.prepare(tiny), [], corpus_module.file_digest
    monkeypatch.setattr(corpus_module, "_ALWAYS_CHECKED", 0)
    monkeypatch.setattr(corpus_module, "file_digest", lambda file: read.append(file.name) or digest(file))
    nb.prepare(tiny)
    assert not read
    os.utime(corpus.path / "tokens.bin", (1, 1))
    for _ in range(2):
        nb.prepare(tiny)
    assert read == ["tokens.bin"]
    DAMAGE["zeroed"](corpus.path / "tokens.bin")
    assert nb.prepare(tiny).tokens.any()


@pytest.mark.parametrize("damaged", [False, True])
def test_a_corpus_cached_without_digests_is_kept_if_it_is_whole(tiny, damaged):
    corpus = nb.prepare(tiny)
    record = json.loads((corpus.path / "corpus.json").read_text())
    del record["files"]
    (corpus.path / "corpus.json").write_text(json.dumps(record))
    if damaged:
        DAMAGE["zeroed"](corpus.path / "tokens.bin")
    cfg = tiny if damaged else tiny.override({"data.source": "gone.txt"})
    assert reopen(corpus.path.name, cfg).tokens.any()


def test_no_bar_is_drawn_without_progress(tmp_path, capfd):
    (tmp_path / "a.txt").write_text("Some words to read. " * 50)
    cfg = nb.Config.load("quick", {"data.source": tmp_path, "data.tokenizer": "byte"})
    nb.prepare(cfg, progress=False)
    assert capfd.readouterr().err == ""
    nb.prepare(cfg.override({"data.val_fraction": 0.2}))
    assert "tokenizing" in capfd.readouterr().err


def test_a_built_in_task_is_generated_again_by_another_release(monkeypatch):
    before = nb.prepare(cfg := nb.Config.load("quick", {"data.documents": 50}))
    monkeypatch.setattr(nb, "__version__", "99")
    assert nb.prepare(cfg).path != before.path and nb.prepare(cfg).fingerprint == before.fingerprint
