"""The chat server, started here on the loopback interface."""

import http.client
import json
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import openai
import pytest
from helpers import command

import neurobench as nb
from neurobench.chat import Chat, Limits, replies, serving, write_questions
from neurobench.trainer.loop import create_run

pytestmark = pytest.mark.filterwarnings("ignore:^deprecated$")  # the client says so of plain completions
LIMITS = Limits(body_bytes=5000, messages=6, prompt_tokens=300, max_tokens=10**6, requests=8)
TOOL = {"type": "function", "function": {"name": "add"}}
ENDLESS = {"prompt": "aaa", "temperature": 0, "max_tokens": 10**6}  # greedy, it falls into a loop


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    data = {"data.source": write_questions(folder / "questions.jsonl", 20), "model.context": 128}
    return create_run(nb.Config.load("quick", data | {"model.d_model": 32}), folder / "run")


@pytest.fixture(scope="module")
def address(run):
    with serving(run, limits=LIMITS, allow_hosts=["Bench.test"]) as started:
        yield started


@pytest.fixture(scope="module")
def client(address):
    with openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0) as opened:
        yield opened


def connect(address, path, body=None, headers=None):
    connection = http.client.HTTPConnection(address.removeprefix("http://"), timeout=30)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, body, headers or {})
    return closing(connection)


def ask(address, path, body=None, headers=None):
    with connect(address, path, body, headers) as connection:
        return (response := connection.getresponse()).status, json.load(response)


def wait_for_requests(address, count):
    deadline = time.monotonic() + 20
    while (health := ask(address, "/health")[1])["requests"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return health


def user(text):
    return [{"role": "user", "content": text}]


def test_chat_completions_whole_and_streamed(client, run):
    options = {
        "model": client.models.list().data[0].id,
        "messages": user("Who?"),
        "max_completion_tokens": 12,
        "seed": 5,
    }
    whole = client.chat.completions.create(**options)
    choice, expected = whole.choices[0], Chat(run, max_tokens=12, seed=5).say("Who?")
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(run.tokenizer.encode("Who?")) + 4, 12)
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected and last.usage == whole.usage
    assert chunks[0].choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "length"
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    openai.types.chat.ChatCompletionChunk.model_validate(chunks[1].to_dict())


@pytest.mark.parametrize(
    ("fields", "same_as"),
    [
        ({"tool_choice": "none", "parallel_tool_calls": False, "modalities": ["text"], "stop": ""}, {}),
        ({"tool_choice": "auto", "parallel_tool_calls": True, "tools": [], "functions": [], "stop": ["", ""]}, {}),
        ({"tool_choice": "none", "tools": [TOOL], "function_call": "none", "functions": [TOOL["function"]]}, {}),
        ({"reasoning_effort": "none", "verbosity": "medium", "audio": None, "logit_bias": {"5": 0}, "n": 1}, {}),
        ({"prompt_cache_retention": "24h", "prediction": {"type": "content", "content": "The fox."}}, {}),
        ({"repetition_penalty": 1.0, "min_p": 0.0, "stream_options": {"include_usage": None}}, {}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_p": 0, "seed": -1}, {"temperature": 0}),
    ],
)
def test_a_field_that_asks_for_nothing_we_lack_is_accepted(client, run, fields, same_as):
    answer = client.chat.completions.create(model="any", messages=user("Who?"), max_tokens=8, seed=5, extra_body=fields)
    assert answer.choices[0].message.content == Chat(run, max_tokens=8, seed=5, **same_as).say("Who?")


def test_a_client_may_send_a_reply_back_as_it_got_it(client):
    options = {"model": "any", "max_tokens": 4, "seed": 5}
    reply = client.chat.completions.create(messages=user("Who?"), **options).choices[0].message
    as_got, plain = (
        client.chat.completions.create(messages=[*user("Who?"), message, *user("And?")], **options).choices
        for message in (reply.model_dump(), {"role": "assistant", "content": reply.content})
    )
    assert as_got == plain


def test_the_model_is_found_by_its_id(client):
    assert [client.models.retrieve("run")] == client.models.list().data
    with pytest.raises(openai.NotFoundError, match="no model named 'some/other'; this server has 'run'"):
        client.models.retrieve("some/other")


def test_plain_completions_and_stop_sequences(client):
    options = {"model": "any", "prompt": "One day", "max_tokens": 30, "seed": 2, "temperature": 2}
    text = client.completions.create(**options).choices[0].text
    stop = text[len(text) // 2 :][:5]
    chunks = [chunk.choices[0] for chunk in client.completions.create(**options, stop=stop, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == text.partition(stop)[0] != ""
    assert chunks[-1].finish_reason == "stop"


def test_a_base_run_continues_the_messages(finished):
    with serving(finished) as address:
        _, answer = ask(address, "/v1/chat/completions", {"messages": user("One"), "max_tokens": 9, "seed": 0})
        assert ask(address, "/health")[1]["chat"] is False
    assert "One" + answer["choices"][0]["message"]["content"] == finished.generate("One", 9, seed=0)


def test_eight_at_once_each_get_the_reply_they_would_get_alone(address, client, monkeypatch):
    def reply(seed):
        options = {"model": "any", "messages": user("Who? " * (seed + 1)), "max_tokens": 30, "seed": seed}
        options |= {"temperature": 2, "extra_body": {"signals": ["surprise", "state"] if seed % 4 == 0 else []}}
        if seed % 2:
            return "".join(
                part.choices[0].delta.content for part in client.chat.completions.create(**options, stream=True)
            )
        return client.chat.completions.create(**options).choices[0].to_json()

    all_in, draws = threading.Event(), replies.draws
    monkeypatch.setattr(replies, "draws", lambda *arguments: all_in.wait(30) and draws(*arguments))
    with ThreadPoolExecutor(8) as pool:
        together = pool.map(reply, range(8))
        wait_for_requests(address, 8)
        all_in.set()
    assert list(together) == (alone := list(map(reply, range(8)))) and len(set(alone)) == 8


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"messages": user("a" * 5000)}, 413, "limit of 5,000 bytes"),
        ((b" " * 1000,) * 6, 413, "limit of 5,000 bytes"),  # sent in chunks, with no length declared
        ({"messages": user("a") * 7}, 400, "messages: 7 is over this server's limit of 6"),
        ({"messages": user("~" * 297), "stream": True}, 400, "prompt_tokens: 301 is over"),
        ({"messages": user("a"), "max_tokens": 10**6 + 1}, 400, "max_tokens: 1,000,001 is over"),
        ({"messages": user("a"), "temperature": -1}, 400, "temperature: input should be greater"),
        ({"messages": user("a"), "temperature": float("nan")}, 400, "temperature: input should be a finite"),
        ({"messages": user("a"), "frequency_penalty": 1}, 400, "supports only 0"),
        ({"messages": user("a"), "stop": [1]}, 400, "stop: input should be a valid string"),
        ({"messages": user("a"), "tools": [TOOL], "tool_choice": "auto"}, 400, "tools: this server supports only []"),
        ({"messages": user("a"), "tool_choice": "required"}, 400, 'tool_choice: this server supports only "none" or'),
        ({"messages": user("a"), "modalities": ["text", "audio"]}, 400, 'modalities: this server supports only ["t'),
        ({"messages": user("a"), "logit_bias": {"5": 0, "6": 1}}, 400, "logit_bias: this server supports only {}"),
        ({"messages": user("a"), "reasoning_effort": "high"}, 400, "reasoning_effort: this server supports only"),
        ({"messages": user("a"), "web_search_options": {}}, 400, "no option 'web_search_options'"),
        ({"messages": user("a"), "signals": ["sate"]}, 400, "did you mean 'state'"),
        ({"messages": user("\ud83d")}, 400, "surrogate"),
        ({"messages": user("a"), "\ud83d": 1}, 400, "no option"),
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "message 1 has the unknown role 'tool'"),
        ({"messages": []}, 400, "one or more messages"),
        ({"prompt": "a"}, 400, "JSON object with `messages`"),
        (b'{"messages": ', 400, "not JSON"),
        (b'"\xff"', 400, "UTF-8"),
    ],
)
def test_a_bad_request_is_refused_before_the_model_runs(address, body, status, message):
    drawn = ask(address, "/health")[1]["tokens_drawn"]
    got, answer = ask(address, "/v1/chat/completions", body)
    assert got == status and message in answer["error"]["message"]
    assert ask(address, "/health")[1]["tokens_drawn"] == drawn


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "bench.test"}, 200),
        ({"Host": "elsewhere.test"}, 403),
        ({"Host": "elsewhere.test", "Origin": "http://elsewhere.test"}, 403),
        ({"Host": "127.0.0.1.elsewhere.test"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://elsewhere.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_only_its_own_host_and_origin_are_answered(address, headers, status):
    assert ask(address, "/health", None, headers)[0] == status
    assert ask(address, "/v1/completions", {"prompt": "a", "max_tokens": 1}, headers)[0] == status


def test_a_full_queue_is_refused_and_clients_that_leave_stop_their_replies(address, client):
    with ExitStack() as connections:
        for number in range(8):
            connections.enter_context(connect(address, "/v1/completions", ENDLESS | {"stream": number % 2 == 0}))
        before = wait_for_requests(address, 8)["tokens_drawn"]
        with pytest.raises(openai.RateLimitError, match="8 requests are waiting"):
            client.completions.create(model="any", prompt="a")
    wait_for_requests(address, 0)
    client.completions.create(model="any", prompt="a", max_tokens=1)  # comes after any step that was under way
    after = wait_for_requests(address, 0)["tokens_drawn"]
    time.sleep(0.3)
    assert ask(address, "/health")[1]["tokens_drawn"] == after > before


def test_a_port_that_is_taken_is_named(address, run):
    with pytest.raises(nb.NeurobenchError, match="in use"), serving(run, int(address.rpartition(":")[2])):
        pass


def test_the_command_serves_on_loopback_and_ends_quietly_in_mid_reply(run):
    arguments = command("chat", run.path, "--web", "--port=0", "--limit=max_tokens=1e6")
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal
    ) as server:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
            with connect(address, "/v1/completions", ENDLESS):
                assert wait_for_requests(address, 1)["status"] == "ok"
                server.send_signal(signal.SIGINT)
                assert server.communicate(timeout=30)[1] == "" and server.returncode == 0
        finally:
            server.kill()
