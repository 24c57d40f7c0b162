"""The explorer, the training panel and the chat page in headless Chromium, on a model whose layers differ."""

import layered
import pytest
from gestures import ask_kernel, choose, enter, press
from playwright.sync_api import expect

import neurobench as nb
from neurobench.bench.browser import lab_server, run_notebook, write_notebook
from neurobench.chat.server import serving

PROMPT = "Ada had a ball at the barn."


@pytest.fixture
def run(tiny, tmp_path):
    return layered.train(tiny, tmp_path / "run", "mine,synaptic,none,mine", "relu2,moe,selective,relu2")


def test_a_saved_explorer_offers_each_layer_what_it_has(page, run, tmp_path):
    page.goto(nb.explore(run, PROMPT).save(tmp_path / "page.html").as_uri())
    panel, traced = page.locator(".neurobench"), nb.trace(run, PROMPT)
    layer, signal = (page.get_by_label(name, exact=True) for name in ("layer", "signal"))
    expect(panel).to_have_attribute("data-drawn", "2/state")
    expect(page.locator(".no-experts")).to_have_text("Layer 2 has no experts; they are in layer 1.")
    expect(page.locator(".strongest")).to_have_text("Layer 2 has no synapses; they are in layer 1.")

    choose(layer, 3)
    expect(panel).to_have_attribute("data-drawn", "3/memory")
    offered = signal.locator("option").all_text_contents()
    assert offered == ["forget", "memory_decay", "memory_update", "memory", "hidden"]
    expect(signal).to_have_value("memory")
    enter(page.get_by_label("neurons", exact=True), "100")
    page.locator(".strip span").nth(6).click()
    shown = float(page.locator(".legend output").text_content())
    assert shown == pytest.approx(traced[3, "memory"][6, 100].item(), rel=6e-3)
    page.screenshot(path=tmp_path / "memory.png")
    choose(signal, "forget")
    choose(layer, 0)
    expect(panel).to_have_attribute("data-drawn", "0/forget")

    choose(layer, 1)
    expect(panel).to_have_attribute("data-drawn", "1/hidden")
    gates, slots = traced[1, "routing"][6].topk(2)
    expect(page.locator(".gates")).to_contain_text(f"expert {slots[0]} ({gates[0]:.2f})")
    expect(page.locator(".no-experts")).to_be_hidden()
    choose(page.get_by_label("head"), 1)
    lag = traced[1, "attention_rested"][6, 1].argmax()
    expect(page.locator(".strongest")).to_contain_text(f"best-matching key {6 - lag} ")
    page.screenshot(path=tmp_path / "experts.png")


def test_live_explorers_side_by_side_each_follow_their_own_layers(page, run, tiny, tmp_path):
    other = layered.train(tiny, tmp_path / "other", "synaptic,softmax", "moe,relu2")
    source = "import neurobench as nb\nnb.load_plugin('run/plugin.py')\n"
    source += f"pair = nb.explore(['run', 'other'], {PROMPT!r})\npair"
    with lab_server(tmp_path) as address:
        run_notebook(page, address.format(write_notebook(tmp_path / "pair.ipynb", [source])))
        left, right = (page.locator(".neurobench").nth(side) for side in (0, 1))
        expect(left).to_have_attribute("data-drawn", "2/state", timeout=60_000)
        expect(right).to_have_attribute("data-drawn", "0/hidden")
        choose(right.get_by_label("layer", exact=True), 3)
        expect(right.locator(".no-experts")).to_have_text("Layer 3 has no experts; they are in layers 0, 2.")
        choose(right.get_by_label("layer", exact=True), 2)
        right.locator(".routed span").nth(5).click()
        gates, slots = nb.trace(other, PROMPT)[2, "routing"][5].topk(2)
        expect(right.locator(".gates")).to_contain_text(f"expert {slots[0]} ({gates[0]:.2f})")

        choose(left.get_by_label("layer", exact=True), 3)
        expect(left).to_have_attribute("data-drawn", "3/memory")
        expect(left).to_have_attribute("data-cursor", "5")
        press(left, "Apply")
        expect(left.locator(".effect")).to_contain_text("zero all neurons of layer 3 at token 5, in memory")
        effect = nb.intervene(run, PROMPT, nb.Intervention("zero", 3, at=5, signal="memory"))
        assert ask_kernel(page, "pair.children[0].effect.loss_change") == pytest.approx(effect.loss_change, abs=1e-4)
        page.screenshot(path=tmp_path / "pair.png")


def test_the_training_panel_says_whose_half_lives_it_shows(page, run, tmp_path):
    panel = nb.watch(run)
    page.goto(panel.save(tmp_path / "page.html").as_uri())
    panel.close()
    expect(page.locator(".legend").last).to_contain_text("state in layer 2")
    page.screenshot(path=tmp_path / "watch.png")


def test_the_chat_page_colours_by_the_layers_that_have_the_signal(page, run, tmp_path):
    with serving(run, 0) as address:
        page.goto(address)
        enter(page.locator("textarea").last, PROMPT)
        token, layer = page.locator(".token").first, page.get_by_label("layer", exact=True)
        expect(token).to_be_attached()
        memory = [nb.trace(run, PROMPT)[at, "memory"][-1].abs().mean().item() for at in (0, 3)]
        choose(page.get_by_label("signal"), "memory")
        assert layer.locator("option").all_text_contents() == ["mean of layers 0, 3", "layer 0", "layer 3"]
        assert float(token.get_attribute("title").split()[-1]) == pytest.approx(sum(memory) / 2, rel=6e-3)
        choose(layer, "layer 3")
        assert float(token.get_attribute("title").split()[-1]) == pytest.approx(memory[1], rel=6e-3)
        page.screenshot(path=tmp_path / "chat.png")
        choose(page.get_by_label("signal"), "state")
        assert layer.locator("option").all_text_contents() == ["layer 2"]
