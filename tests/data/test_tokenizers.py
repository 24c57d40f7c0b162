"""Any real tokenizer: the library's tokens, the library's text, and bytes that are true or absent."""

import functools
import json
import math
import os
import random
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

import neurobench as nb
from neurobench.chat import Speaker
from neurobench.data.batches import held_out_batches
from neurobench.data.tokenizer import Tokenizer, byte_tokenizer
from neurobench.model.sampling import Sampling, sample

HUB = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5": "google-t5/t5-small",
    "bert": "google-bert/bert-base-uncased",
}
SAMPLE = ["the otter sleeps under the willow.\nthe heron waits.\n\n" * 4]
WORDS = [
    "the",
    " the",
    " otter",
    "Willow",
    ".",
    ".\n",
    "\n\n",
    "  ",
    " ",
    " naïve",
    "水車",
    " дом",
    "🦦",
    "\ufffd",
    "123",
]
TEXT = st.lists(st.sampled_from(WORDS) | st.characters(exclude_categories=["Cs", "Cc"]), max_size=20).map("".join)


def llama_layout():
    """No pre-tokenizer, a marker before the text, merges across words, and bytes for the rest."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.train_from_iterator(SAMPLE, trainers.BpeTrainer(vocab_size=50, show_progress=False))
    model = json.loads(backend.to_str())["model"]
    names = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocabulary = {name: index for index, name in enumerate(names)}
    backend.model = models.BPE(vocabulary, list(map(tuple, model["merges"])), unk_token="<unk>", byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


def joined_line_ends():
    """Byte-level, with punctuation and the line ends after it in one token, as in Llama 3 and Qwen."""
    backend = tokenizers.Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\w+| ?[^\s\w]+\n*|\s+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(SAMPLE, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return backend


def three_words():
    backend = tokenizers.Tokenizer(models.WordLevel({"[UNK]": 0, "the": 1, "otter": 2}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(["[UNK]"])
    return backend


MADE = {"llama": llama_layout, "qwen": joined_line_ends, "words": three_words, "byte": lambda: byte_tokenizer().backend}
every_tokenizer = pytest.mark.parametrize("kind", [*MADE, *HUB])
LOSSLESS = ["llama", "qwen", "byte", "gpt2"]


@pytest.fixture(scope="session")
def file_of(tmp_path_factory):
    """A kind's tokenizer.json. One from the Hub is fetched by name, in a process that may use the network."""

    @functools.cache
    def fetch(kind):
        if kind in MADE:
            MADE[kind]().save(str(path := tmp_path_factory.mktemp(kind) / "tokenizer.json"))
            return path
        code = f"from neurobench.data.tokenizer import tokenizer_file; print(tokenizer_file({HUB[kind]!r}, False))"
        online = os.environ | {"HF_HUB_OFFLINE": "0"}
        done = subprocess.run([sys.executable, "-c", code], env=online, capture_output=True, text=True)
        assert not done.returncode or "NeurobenchError" in done.stderr, done.stderr
        return None if done.returncode else Path(done.stdout.strip())

    return lambda kind: fetch(kind) or pytest.skip(f"{HUB[kind]} cannot be fetched from the Hub")


@functools.cache
def loaded(file):
    """Ours, and the library's own."""
    return Tokenizer.load(file), tokenizers.Tokenizer.from_file(str(file))


def ids_of(library, text):
    return library.encode(text, add_special_tokens=False).ids


@every_tokenizer
@given(prompt=TEXT, text=TEXT)
def test_a_stream_and_a_trace_give_the_librarys_text(file_of, kind, prompt, text):
    ours, library = loaded(file_of(kind))
    before, ids = ids_of(library, prompt), ids_of(library, text)
    assert ours.encode(text) == ids
    assert library.decode(before) + "".join(ours.stream(ids, after=before)) == library.decode(before + ids)
    assert "".join(ours.stream(ids, after=[*before, ours.boundary])) == library.decode(ids)
    shown = [label for token, label in zip(ids, ours.labels(ids), strict=True) if token not in ours.controls]
    assert "".join(shown) == library.decode(ids)


@every_tokenizer
@given(draws=st.lists(st.integers(0, 400) | st.integers(0, 60_000), max_size=30))
def test_tokens_drawn_at_random_stream_as_the_library_decodes_them(file_of, kind, draws):
    ours, library = loaded(file_of(kind))
    ids = [draw % library.get_vocab_size() for draw in draws]
    assert "".join(ours.stream(ids)) == library.decode(ids)
    assert len(ours.labels(ids)) == len(ours.names(ids)) == len(ids)


@pytest.mark.parametrize("kind", LOSSLESS)
@given(text=TEXT.filter(lambda text: "▁" not in text))
def test_text_round_trips_and_its_tokens_bytes_sum_to_its_length(file_of, kind, text):
    ours, _ = loaded(file_of(kind))
    ids = np.array([ours.boundary, *ours.encode(text)])
    assert ours.decode(ids.tolist()) == text
    assert ours.text_bytes(ids[1:], ids[:-1]) == len(text.encode())


@pytest.mark.parametrize("kind", ["llama", "t5", "bert"])
def test_a_token_by_itself_keeps_the_space_that_starts_its_word(file_of, kind):
    ours, library = loaded(file_of(kind))
    assert ours.names(ids_of(library, "the"))[0].startswith(" ")


def prepared(path, text, file):
    path.write_text(text, encoding="utf-8")
    return nb.prepare(nb.Config.load("quick", {"data.source": path, "data.tokenizer": file}), progress=False)


@every_tokenizer
@pytest.mark.parametrize(
    "words",
    [WORDS, ["the otter sleeps under the willow. "], ["水車", "a", "aa", "11"]],
    ids=["mixed", "repeated", "spaceless"],
)
def test_a_long_text_gets_the_librarys_tokens_and_true_bytes_or_none(file_of, tmp_path, kind, words):
    text = "the " * 99 + "".join(random.Random(0).choices(words, k=60_000 // len(words[0]))) + " the otter"
    corpus, (_, library) = prepared(tmp_path / "a.txt", text, file_of(kind)), loaded(file_of(kind))
    ids, split = ids_of(library, text), corpus.layout.split
    assert corpus.tokens[1:].tolist() == ids
    lossless = library.decode(ids) == text
    held_out = len(text.encode()) - len(library.decode(ids[: split - 1]).encode())
    assert corpus.layout.held_out_bytes == (held_out if lossless else None)
    assert lossless or kind not in LOSSLESS


HAN = " ".join(map(chr, random.Random(0).choices(range(0x4E00, 0x4E40), k=1500)))


@pytest.mark.parametrize("kind", ["words", "t5", "bert"])
def test_text_that_a_tokenizer_loses_earns_no_score(file_of, tiny, tmp_path, kind):
    (tmp_path / "han.txt").write_text(HAN, encoding="utf-8")
    cfg = tiny.override({"data.source": tmp_path / "han.txt", "data.tokenizer": file_of(kind), "train.steps": 2})
    scores = nb.train(cfg, tmp_path / "run", progress=False).scores
    assert scores["unknown_fraction"] > 0.4 and not scores.keys() & {"bits_per_byte", "accuracy", "perplexity"}


def test_a_character_run_has_no_bits_per_byte_on_characters_that_it_lacks(finished, tmp_path):
    (tmp_path / "han.txt").write_text(HAN, encoding="utf-8")
    scores = nb.evaluate(finished, source=tmp_path / "han.txt")
    assert scores["unknown_fraction"] > 0.4 and not scores.keys() & {"bits_per_byte", "accuracy", "perplexity"}


def test_bits_per_byte_of_a_sample_are_those_of_its_own_bytes(tiny, tmp_path):
    (tmp_path / "a.txt").write_text("".join(random.Random(0).choices("a猫", k=8000)), encoding="utf-8")
    cfg = tiny.override({"data.source": tmp_path / "a.txt", "train.steps": 2, "train.score_tokens": 64})
    run = nb.train(cfg, tmp_path / "run", progress=False)
    scored = torch.cat([batch.targets[batch.targets >= 0] for batch in held_out_batches(run.corpus(), cfg, 64)])
    bits = run.scores["loss"] * len(scored) / math.log(2)
    assert run.scores["bits_per_byte"] == pytest.approx(bits / len(run.tokenizer.decode(scored.tolist()).encode()))


def test_a_tokenizer_is_found_by_its_folder_and_a_wrong_name_is_refused(file_of, tiny):
    assert nb.prepare(tiny.override({"data.tokenizer": file_of("byte").parent})).tokenizer.vocab_size == 257
    with pytest.raises(nb.NeurobenchError, match="'absent.json' is not bpe, char, byte or the path"):
        nb.prepare(tiny.override({"data.tokenizer": "absent.json"}))


@pytest.mark.parametrize("kind", ["llama", "byte"])
def test_samples_and_replies_are_the_decoding_of_what_was_drawn(file_of, tiny, tmp_path, kind):
    run = nb.create_run(tiny.override({"data.tokenizer": file_of(kind)}), tmp_path)
    _, library = loaded(file_of(kind))
    speaker, prompt = Speaker(run), "the caf\ufffd the"
    for seed in range(8):
        sampling = Sampling(max_tokens=12, seed=seed)
        ids = run.encode(prompt)
        drawn = list(takewhile(run.tokenizer.boundary.__ne__, sample(run.shared(), ids, sampling, [])))
        assert run.generate(prompt, 12, seed=seed) == library.decode(ids + drawn)
        reply = list(speaker.reply(prompt, sampling))
        assert len(reply) == len(drawn) and prompt + "".join(token.text for token in reply) == library.decode(
            ids + drawn
        )
    assert "caf" not in "".join(run.stream("the otter by the caf\ufffd", 3, seed=0))
