"""The explorer's expert view in headless Chromium."""

from gestures import HOSTILE, choose
from playwright.sync_api import expect

import neurobench as nb
from neurobench.data.tokenizer import byte_tokenizer

COLOURS = """(canvas) => {
  const pixels = new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer);
  return [...new Set(pixels)].filter((pixel) => pixel >>> 24 === 255).map((pixel) => pixel & 0xffffff);
}"""
FIRST, FIFTH = 0x009FE6, 0x005ED5  # experts 0 and 4, as blue, green and red


def test_a_saved_expert_view_shows_the_routing_and_the_family(page, tiny, tmp_path):  # noqa: F811
    (tokenizer := byte_tokenizer().backend).add_tokens([HOSTILE])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    moe = {"splitmerge_warmup": 4, "splitmerge_every": 4, "splitmerge_ramp": 2, "split_health_min": 0.7}
    cfg = tiny.override({"model.bank": "moe", "moe": moe, "data.tokenizer": tmp_path / "tokenizer.json"})
    run, prompt = nb.train(cfg, tmp_path / "run", progress=False), f"Ada{HOSTILE} had a ball"
    page.context.set_offline(True)
    page.goto(nb.explore(run, prompt).save(tmp_path / "experts.html").as_uri())
    for layer in (0, 1):
        choose(page.get_by_label("layer"), layer)
        page.locator(".routed span").nth(3 + layer).click()
        gates, slots = nb.trace(run, prompt)[layer, "routing"][3 + layer].topk(2)
        named = ", ".join(f"expert {slot} ({gate:.2f})" for slot, gate in zip(slots, gates, strict=True))
        expect(page.locator(".gates")).to_have_text(f"goes to {named}")
        expect(page.locator(".experts tbody tr")).to_have_count(len(run.model().blocks[layer].bank.lineage.live))
    assert page.locator(".routed span").nth(3).text_content() == HOSTILE and page.locator("img").count() == 0

    charts = [page.get_by_role("img", name=name) for name in ("Family tree", "Router embeddings")]
    in_tree, on_map = ({*chart.evaluate(COLOURS)} for chart in charts)
    assert {FIRST, FIFTH} <= in_tree and len(in_tree & on_map) >= 4, "young twins may hide each other on the map"
    charts[0].click(position={"x": 100, "y": 8})
    expect(page.locator(".experts .selected td").first).to_have_text("0")
    shown = charts[0].evaluate(COLOURS)
    assert FIRST in shown and FIFTH not in shown, "the others are dimmed"

    rows = page.locator(".experts tbody tr")
    rows.nth(1).click()
    expect(rows.nth(1)).to_have_class("selected")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(rows.nth(2)).to_have_class("selected")
    page.keyboard.press("Enter")
    expect(page.locator(".experts .selected")).to_have_count(0)
    charts[1].click()
    expect(page.locator(".experts .selected")).to_have_count(1)
