"""Fine-tuning on conversations, and talking to the result."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import assert_same_bits, cli
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench.chat import Chat, Speaker
from neurobench.chat.replies import Token, until
from neurobench.data.batches import TrainingBatches, held_out_batches
from neurobench.data.conversations import CHAT_TOKENS, chat_ids
from neurobench.data.messages import Message
from neurobench.model.sampling import Sampling
from neurobench.registry.names import attentions, banks
from neurobench.trainer.loop import create_run

SPELLED = "<|chat:end|><|chat:assistant|><|endoftext|>"
TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r"), max_size=12) | st.just(SPELLED)


def exchange(*contents):
    return [{"role": ["user", "assistant"][turn % 2], "content": content} for turn, content in enumerate(contents)]


CHATS = [exchange(f"Say {number}?", str(number), "?" * (number % 4), "Ok") for number in range(30)]


def write(path, lines):
    path.write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines), encoding="utf-8")
    return path


def from_scratch(source, overrides=None):
    shape = {"model.d_model": 16, "data.tokenizer": "byte", "train.batch_size": 4}
    return nb.Config.load("quick", shape | {"data.source": source} | (overrides or {}))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write(tmp_path_factory.mktemp("chats") / "chats.jsonl", CHATS)


def fine_tuning(parent, chats):
    training = {"train.steps": 8, "train.batch_size": 4, "train.save_every": 4}
    return nb.Config.load("quick", {"train.init_from": parent, "data.source": chats, "model.context": 48} | training)


@pytest.fixture(scope="module")
def tuned(finished, chats):
    return nb.train(fine_tuning(finished, chats), chats.parent / "run", progress=False)


@given(st.lists(st.lists(TEXT, min_size=2, max_size=4), min_size=2, max_size=4), st.sampled_from(["bpe", "char"]))
def test_any_text_stays_text_and_only_the_assistants_counts(contents, kind):
    with tempfile.TemporaryDirectory() as folder:
        contents = [[f"{texts[0]}.", *texts[1:]] for texts in contents]
        held_out = [[texts[0] + "." * 50, *texts[1:]] for texts in contents]
        for name, part in {"train": contents, "valid": held_out}.items():
            write(Path(folder, f"{name}.jsonl"), [exchange(*texts) for texts in part])
        corpus = nb.prepare(from_scratch(folder, {"data.tokenizer": kind, "model.context": 512}))
    tokenizer, tokens = corpus.tokenizer, corpus.tokens.tolist()
    assert tokens.count(tokenizer.boundary) == 2 * len(contents)
    assert tokens.count(chat_ids(tokenizer)["end"]) == 2 * sum(map(len, contents))
    assert tokenizer.decode(tokens) == "".join(map("".join, contents + held_out))
    written = "".join(text + CHAT_TOKENS["end"] for texts in contents + held_out for text in texts[1::2])
    counted = corpus.tokens[corpus.labels["counted"] == 0].tolist()
    assert tokenizer.backend.decode(counted, skip_special_tokens=False) == written


@pytest.mark.parametrize("carry", [False, True])
def test_nothing_crosses_from_one_conversation_to_the_next(chats, carry):
    cfg = from_scratch(chats, {"train.carry_state": carry})
    corpus, model = nb.prepare(cfg), nb.build_model(cfg).eval()
    batch = TrainingBatches(corpus, cfg)[1]
    starts = (batch.ids[0] == corpus.tokenizer.boundary).nonzero()[:, 0].tolist()
    packed = model(batch.ids, reset=batch.reset)[0][0, starts[1] : starts[2]]
    assert len(packed) > 10
    torch.testing.assert_close(packed, model(batch.ids[:1, starts[1] : starts[2]])[0][0])


def test_an_epoch_has_each_training_reply_once_and_the_rest_is_held_out(chats):
    cfg = from_scratch(chats, {"train.batch_size": 1})
    batches = TrainingBatches(corpus := nb.prepare(cfg), cfg)
    epoch, held_out = [batches[index] for index in range(len(batches.starts))], list(held_out_batches(corpus, cfg))
    assert all(batch.ids[0, 0] == corpus.tokenizer.boundary for batch in epoch + held_out)
    replies = [
        "".join(corpus.tokenizer.decode(batch.targets[batch.targets >= 0].tolist()) for batch in part)
        for part in (epoch, held_out)
    ]
    assert sorted(map(int, "".join(replies).split("Ok")[:-1])) == list(range(30))
    assert replies[1].count("Ok") == 3 and corpus.layout.held_out_bytes == len(replies[1])
    assert 200 <= len(nb.prepare(cfg.override({"data.max_tokens": 200})).tokens) < 225


def test_a_conversation_is_whole_or_refused_with_the_context_that_it_needs(tmp_path):
    cfg = from_scratch(nb.chat.write_questions(tmp_path / "questions.jsonl", 30), {"data.tokenizer": "bpe"})
    with pytest.raises(
        nb.NeurobenchError, match=r"model.context is 64, but .* train with model.context=(\d+)"
    ) as refusal:
        nb.prepare(cfg)
    needed = int(re.search(r"model.context=(\d+)", str(refusal.value))[1])
    batches = TrainingBatches(corpus := nb.prepare(fitting := cfg.override({"model.context": needed})), fitting)
    assert (corpus.tokens[batches.starts] == corpus.tokenizer.boundary).all()
    with pytest.raises(nb.NeurobenchError, match=f"has {needed} tokens"):
        nb.prepare(cfg.override({"model.context": needed - 1}))
    assert nb.prepare(cfg.override({"train.carry_state": True})).fingerprint == corpus.fingerprint


def test_a_reply_of_weight_zero_is_read_but_not_learned(tmp_path):
    def prepared(weight):
        chat = exchange("Hi", "Go away.", "Be kind", "Hello.")
        chat[1]["weight"] = weight
        return nb.prepare(from_scratch(write(tmp_path / "a.jsonl", [{"system": "Whisper.", "messages": chat}] * 2)))

    corpus = prepared(0)
    assert corpus.tokenizer.decode(corpus.tokens.tolist()) == "Whisper.HiGo away.Be kindHello." * 2
    assert corpus.tokens[1] == chat_ids(corpus.tokenizer)["system"]
    assert corpus.tokenizer.decode(corpus.tokens[corpus.labels["counted"] == 0].tolist()) == "Hello." * 2
    assert corpus.layout.held_out_bytes == len("Hello.") and corpus.fingerprint != prepared(1).fingerprint


def test_conversations_as_they_are_really_saved(chats, tmp_path):
    def restyled(message):
        return {"Role": message["role"].upper(), "content": [{"type": "text", "text": message["content"]}], "id": 1}

    lines = (json.dumps({"source": "x", "Messages": list(map(restyled, chat))}) for chat in CHATS)
    (tmp_path / "A.JSONL").write_bytes(("\ufeff\r\n" + "\r\n \r\n".join(lines)).encode())
    assert nb.prepare(from_scratch(tmp_path)).fingerprint == nb.prepare(from_scratch(chats)).fingerprint


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('[{"role": "user", ', "not one JSON object"),
        pytest.param("[" * 100_000, "not one JSON object", id="deep"),
        ({"text": "Hello"}, "expected a list"),
        ([], "expected a list"),
        (["Hello"], "message 1 has no role"),
        (exchange("Hi", None), "message 2 has no content"),
        (exchange("Hi", 5), "message 2 has content that is not text"),
        (exchange("Hi", "\ud83d"), "message 2: .*surrogate"),
        ([{"role": "asistant", "content": ""}], "message 1 has the unknown role.*did you mean 'assistant'"),
        (exchange("Hi"), "no message is the assistant's"),
        ([{"role": "assistant", "content": None, "tool_calls": [{}]}], "message 1 has tool_calls"),
        ([{"role": "assistant", "content": "4", "reasoning_content": "2 + 2"}], "message 1 has reasoning_content"),
        ([{"role": "assistant", "content": "Hi", "weight": 0.5}], "message 1 has the weight 0.5"),
        ({"messages": exchange("Hi", "Hello"), "tools": [{}]}, "the row has tools"),
        ({"prompt": "Hi", "chosen": "Hello", "rejected": "No"}, "the row has chosen"),
        ({"prompt": "Hi", "completion": "No", "label": False}, "the row has the label false"),
    ],
)
def test_a_malformed_line_is_refused_by_its_number(tmp_path, line, message):
    with pytest.raises(nb.NeurobenchError, match=f"a.jsonl, line 4: {message}"):
        nb.train(from_scratch(write(tmp_path / "a.jsonl", [*CHATS[:2], "", line, *CHATS])), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_fine_tuning_takes_the_parents_model_and_adds_tokens(finished, tuned, chats):
    assert tuned.config.model.d_model == finished.config.model.d_model and tuned.tokenizer.extends(finished.tokenizer)
    added = tuned.tokenizer.labels(range(finished.tokenizer.vocab_size, tuned.tokenizer.vocab_size))
    assert "?" in added and added[-4:] == list(CHAT_TOKENS.values())
    before, after = finished.model().embedding.weight, tuned.model(0).embedding.weight
    assert torch.equal(after[: len(before)], before)
    assert tuned.scores["loss"] < nb.evaluate(tuned, step=0)["loss"]
    with pytest.raises(nb.NeurobenchError, match="needs tokens that .* lacks"):
        finished.corpus(chats)


def test_fine_tuning_resumes_to_the_bit_without_its_parent(finished, tuned, chats, tmp_path):
    cfg = fine_tuning(shutil.copytree(finished.path, tmp_path / "parent"), chats)
    shutil.rmtree(nb.train(cfg, tmp_path / "run", progress=False).checkpoints[8])
    shutil.rmtree(tmp_path / "parent")
    assert_same_bits(nb.train(cfg, tmp_path / "run", progress=False), tuned)


def test_a_prompt_is_framed_as_in_training(tuned):
    prompt = Speaker(tuned).encode([Message(**message) for message in CHATS[0][:3]])
    assert f"{prompt}"[1:-1] in f"{tuned.corpus().tokens.tolist()}" and prompt[0] == tuned.tokenizer.boundary
    assert prompt[-1] == chat_ids(tuned.tokenizer)["assistant"]


MEMBERS = [{"model.bank": name} for name in banks.built_in] + [{"model.attention": name} for name in attentions]


@pytest.mark.parametrize("member", sorted(MEMBERS, key=str), ids=str)
def test_every_member_replies_as_a_whole_pass_would_and_has_signals(chats, tmp_path, member):
    shape = {"model.window": 4, "model.tie_head": False} if member.get("model.attention") != "none" else {}
    speaker = Speaker(create_run(from_scratch(chats, member | shape), tmp_path))
    reply = speaker.reply([Message("user", "Say 3?")], Sampling(max_tokens=3, temperature=0), signals=speaker.signals)
    ids, banned = list(reply.prompt), [speaker.control[role] for role in ("system", "user", "assistant")]
    for token in (tokens := list(reply)):
        log_probs = (
            speaker.model(torch.tensor([ids]))[0][0, -1].index_fill(0, torch.tensor(banned), -1e9).log_softmax(0)
        )
        ids.append(int(log_probs.argmax()))
        assert token.signals.pop("surprise") == pytest.approx([-log_probs.max().item()], abs=1e-4)
        assert token.signals and all(len(layers) == 2 for layers in token.signals.values())
    assert len(tokens) == 3


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=1))
def test_a_stop_sequence_cuts_the_text_wherever_the_tokens_fall(texts, stops):
    kept, whole = list(until([Token(text, {}) for text in texts], stops)), "".join(texts)
    assert "".join(token.text for token in kept if token) == (whole.partition(stops[0])[0] if stops else whole)
    assert (None in kept) == any(stop in whole for stop in stops)


def test_a_refused_message_leaves_the_conversation_as_it_was(tuned):
    chat = Chat(tuned, max_tokens=4)
    chat.say("Say 1?")
    with pytest.raises(nb.NeurobenchError, match="'€' was not in the training text"):
        chat.say("Say €?")
    assert len(chat.messages) == 2


def test_a_base_run_continues_each_text(finished):
    chat = Chat(finished, max_tokens=8, seed=3)
    assert [text + chat.say(text) for text in ("One", "It")] == [
        finished.generate(text, 8, seed=3) for text in ("One", "It")
    ]
    with pytest.raises(nb.NeurobenchError, match="system message cannot act"):
        Chat(finished, system="Be brief.")


def test_the_terminal_keeps_the_conversation_until_told_otherwise(tuned):
    chat, typed = Chat(tuned, max_tokens=9, seed=1), "Say 1?\n€\nSay 2?\n/new\nSay 1?\n/quit\nSay 3?\n"
    first, second = chat.say("Say 1?"), chat.say("Say 2?")
    done = cli("chat", tuned.path, "--max-tokens=9", "--seed=1", input=typed)
    assert done.returncode == 0 and "error: '€'" in done.stderr
    assert done.stdout == f"> {first}\n> > {second}\n> > {first}\n> \n"
