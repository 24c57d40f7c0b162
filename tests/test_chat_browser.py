"""The chat page and panel in headless Chromium, against servers started here on the loopback interface."""

import pytest
from playwright.sync_api import expect
from test_browser import HOSTILE, browser, page  # noqa: F401

import neurobench as nb
from neurobench.bench.browser import ask_kernel, lab_server, run_notebook, write_notebook
from neurobench.chat import Chat, serving, story_questions, write_questions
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
    view.get_by_label("message", exact=True).fill(text)
    view.get_by_label("message", exact=True).press("Enter")


def say(view, text):
    send(view, text)
    expect(view.get_by_role("log")).to_have_attribute("aria-busy", "false")
    return view.locator(".reply").last.text_content()


def sample_with(view, **fields):
    if not view.get_by_label("Seed").is_visible():
        view.get_by_role("button", name="Sampling").click()
    for label, value in fields.items():
        view.get_by_label(label.replace("_", " ")).fill(str(value))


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


# From inside the page, since the whole reply can take less time than a click from outside.
CLICK_AS_THE_REPLY_BEGINS = """(stop) => new MutationObserver((_, watch) => {
  const begun = document.querySelectorAll(".reply")[1]?.textContent.includes("aa");
  if (begun && stop.checkVisibility()) watch.disconnect(), stop.click();
}).observe(document.body, { childList: true, subtree: true })"""


def check_markup_colours_and_stop(view, parrot):
    sample_with(view, Temperature=0, Max_tokens=3)
    assert say(view, HOSTILE) == 3 * HOSTILE and view.locator(".start").text_content() == HOSTILE
    assert view.locator("h4").text_content() == parrot.path.name and not view.locator("img").count()

    view.get_by_label("signal").select_option("state")
    view.get_by_label("layer").select_option("1")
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
    view.get_by_role("button", name="Stop", include_hidden=True).evaluate(CLICK_AS_THE_REPLY_BEGINS)
    send(view, "aaa")
    expect(view.locator(".assistant").last).to_contain_text("Stopped")


def test_the_page_shows_markup_as_text_colours_tokens_and_stops(page, parrot):  # noqa: F811
    with serving(parrot) as address:
        page.goto(address)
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
        check_markup_colours_and_stop(panel, parrot)
        finishes = ask_kernel(page, "[turn.get('finish') for turn in panel.turns]", "panel.save('chat.html')")
        assert finishes == [None, "length", None, "stopped"]
        page.wait_for_timeout(100)
        assert ask_kernel(page, "panel.speaker.drawn") == ask_kernel(
            page, "panel.speaker.drawn", "import time; time.sleep(0.2)"
        )
    page.goto((folder / "chat.html").as_uri())
    expect(page.locator(".reply").first).to_have_text(3 * HOSTILE)
    expect(page.get_by_role("button", name="Send")).to_be_hidden()
