"""The chat page and panel in headless Chromium, against servers started here on the loopback interface."""

import inspect
import re

import pytest
from gestures import HOSTILE, SHORTCUTS, ask_kernel, choose, compose, enter, press, type_in
from playwright.sync_api import expect

import neurobench as nb
from neurobench.bench.browser import lab_server, run_notebook, write_notebook
from neurobench.chat import Chat, server, serving, story_questions, write_questions
from neurobench.chat.replies import Speaker
from neurobench.data.tokenizer import byte_tokenizer
from neurobench.trainer.loop import create_run


@pytest.fixture(scope="module")
def parrot(tiny, tmp_path_factory):
    """Untrained, with small weights and a tied head, it repeats its last token; and one token is a whole attack."""
    folder = tmp_path_factory.mktemp("parrot")
    (tokenizer := byte_tokenizer().backend).add_tokens([HOSTILE])
    tokenizer.save(str(folder / "tokenizer.json"))
    cfg = tiny.override({"data.tokenizer": folder / "tokenizer.json", "model.init_std": 0.005})
    return create_run(cfg, folder / "<img src=x onerror=window.ran=1>")


def send(view, text):
    enter(view.get_by_label("message", exact=True), text)


def say(view, text):
    send(view, text)
    expect(view.get_by_role("log")).to_have_attribute("aria-busy", "false")
    return view.locator(".reply").last.text_content()


def sample_with(view, **fields):
    if not view.get_by_label("Seed").is_visible():
        view.get_by_role("button", name="Sampling").click()
    for label, value in fields.items():
        type_in(view.get_by_label(re.compile(label.replace("_", "."))), value)


def test_a_fine_tuned_model_answers_held_out_questions(page, tmp_path):  # noqa: F811
    small = {"train.batch_size": 8, "train.eval_every": 1000}
    cfg = nb.Config.load("quick", small | {"train.steps": 100, "data.documents": 800})
    base, questions = nb.train(cfg, tmp_path / "base", progress=False), write_questions(tmp_path / "qa.jsonl", 1500)
    tuning = {"train.init_from": base, "data.source": questions, "model.context": 128, "model.window": 128}
    run = nb.train(nb.Config.load("quick", small | tuning | {"train.steps": 180}), tmp_path / "chat", progress=False)
    right, requested, seen = [], [], questions.read_text()
    page.on("request", lambda request: requested.append(request.url))
    with serving(run) as address:
        page.goto(address)
        sample_with(page, Temperature=0)
        for messages in story_questions(8, seed=2):
            assert messages[0]["content"].rpartition(". ")[0] not in seen
            page.get_by_role("button", name="New chat").click()
            pairs = zip(messages[::2], messages[1::2], strict=True)
            right += [say(page, asked["content"]) == answer["content"] for asked, answer in pairs]
        assert sum(right) >= 18, sum(right)  # of 24; guessing gets 3

        sample_with(page, System_message="Be brief.", Temperature=3, Seed=4, Max_tokens=7)
        page.get_by_role("button", name="New chat").click()
        chat = Chat(run, "Be brief.", temperature=3, seed=4, max_tokens=7)
        assert [say(page, text) for text in (HOSTILE, "And?")] == [chat.say(HOSTILE), chat.say("And?")]
        assert page.locator(".user").first.text_content() == HOSTILE and not page.locator("img").count()
    assert all(url.startswith(address) for url in requested)


def slow_down(speaker):
    """The parrot would end a reply before anybody could stop it."""
    import time

    class SlowTurn:
        def __enter__(self):
            time.sleep(0.02)

        def __exit__(self, *_):
            pass

    speaker.turn = SlowTurn()
    return speaker


def check_the_keys(view):
    box = view.get_by_label("message", exact=True)
    enter(box, "  ")
    type_in(box, SHORTCUTS)
    box.press("Shift+Enter")
    compose(box, "猫")
    expect(box).to_have_value(f"{SHORTCUTS}\n猫")
    expect(view.locator(".welcome")).to_be_visible()

    sample_with(view, Temperature="1e", Top_k=1, Top_p=0.5, Seed=3, Max_tokens=2)
    press(view, "Send")
    expect(view.locator(".message")).to_have_text("Temperature is not a number.")
    sample_with(view, Temperature=5)
    press(view, "Sampling")
    expect(view.get_by_label("Seed")).to_be_hidden()
    press(view, "Send")
    expect(view.locator(".assistant")).to_contain_text("Cut off at the token limit")
    assert view.locator(".start").text_content() == f"{SHORTCUTS}\n猫"
    expect(box).to_be_focused()
    press(view, "New chat")
    expect(view.locator(".welcome")).to_be_visible()


def check_markup_colours_and_stop(view, parrot):
    sample_with(view, Temperature=0, Max_tokens=3)
    assert say(view, HOSTILE) == 3 * HOSTILE and view.locator(".start").text_content() == HOSTILE
    assert view.locator("h4").text_content() == parrot.path.name and not view.locator("img").count()

    choose(view.get_by_label("signal"), "state")
    choose(view.get_by_label("layer"), "layer 1")
    expected = nb.trace(parrot, 3 * HOSTILE)[1, "state"].abs().mean(1)
    shown = view.locator(".token").evaluate_all(
        "all => all.map((it) => [it.title, it.style.getPropertyValue('--level')])"
    )
    assert [float(title.removeprefix("state ")) for title, _ in shown] == pytest.approx(expected.tolist(), rel=6e-3)
    levels = (expected - expected.min()) / (expected.max() - expected.min())
    assert [float(level) for _, level in shown] == pytest.approx(levels.tolist(), abs=1e-3)

    sample_with(view, Max_tokens=10**7)
    send(view, "aaa")
    expect(view.get_by_role("status").filter(has_text="over this server's limit")).to_be_visible()
    expect(view.get_by_label("message", exact=True)).to_have_value("aaa")

    sample_with(view, Max_tokens=4096)
    send(view, "aaa")
    expect(view.locator(".reply").last).to_contain_text("aa")
    press(view, "Stop")
    expect(view.locator(".assistant").last).to_contain_text("Stopped")

    send(view, "bbb")
    expect(view.locator(".reply").last).to_contain_text("bb")
    (seed := view.get_by_label("Seed")).press("Escape")
    expect(view.locator(".assistant").last).to_contain_text("Stopped")
    expect(seed).to_be_focused()  # the end of a reply takes the focus from nobody


def test_the_page_shows_markup_as_text_colours_tokens_and_stops(page, parrot, monkeypatch):  # noqa: F811
    monkeypatch.setattr(server, "Speaker", lambda *arguments: slow_down(Speaker(*arguments)))
    with serving(parrot) as address:
        page.goto(address)
        expect(page.get_by_label("message", exact=True)).to_be_focused()
        check_the_keys(page)
        check_markup_colours_and_stop(page, parrot)
        while (health := page.request.get(f"{address}/health").json())["requests"]:
            page.wait_for_timeout(10)
        assert health["tokens_drawn"] < 4096
    send(page, "aaa")
    expect(page.locator(".message")).to_have_text("The server cannot be reached.")


def test_the_panel_does_the_same_and_can_be_saved(page, parrot):  # noqa: F811
    folder = parrot.path.parent
    source = f"import neurobench as nb\npanel = nb.talk({parrot.path.name!r})\npanel"
    with lab_server(folder) as address:
        run_notebook(page, address.format(write_notebook(folder / "chat.ipynb", [source])))
        expect(panel := page.locator(".neurobench.chat")).to_be_visible(timeout=60_000)
        ask_kernel(page, "0", f"{inspect.getsource(slow_down)}\nslow_down(panel.speaker)")
        cells = page.locator(".jp-Notebook .jp-Cell").count()
        check_the_keys(panel)
        assert page.locator(".jp-Notebook .jp-Cell").count() == cells
        check_markup_colours_and_stop(panel, parrot)
        finishes = ask_kernel(page, "[turn.get('finish') for turn in panel.turns]", "panel.save('chat.html')")
        assert finishes == [None, "length", None, "stopped", None, "stopped"]
        page.wait_for_timeout(100)
        assert ask_kernel(page, "panel.speaker.drawn") == ask_kernel(
            page, "panel.speaker.drawn", "import time; time.sleep(0.2)"
        )
    page.goto((folder / "chat.html").as_uri())
    expect(page.locator(".reply").first).to_have_text(3 * HOSTILE)
    expect(page.get_by_role("button", name="Send")).to_be_hidden()
    choose(page.get_by_label("signal"), "surprise")
    expect(page.locator(".token").first).to_have_attribute("title", re.compile(r"surprise \d"))
