"""The panels in headless Chromium, against a real JupyterLab on the loopback interface."""

import json
import re
import shutil
import time

import nbformat
import pytest
from gestures import HOSTILE, SHORTCUTS, ask_kernel, cell, choose, compose, enter, press, slide, type_in
from helpers import ROOT, TINY, cli, words
from playwright.sync_api import expect

import neurobench as nb
from neurobench.bench.browser import lab_server, run_notebook, write_notebook
from neurobench.experiments.study import Study
from neurobench.reports import neurons
from neurobench.reports.page import Report
from neurobench.widgets.explorer import PARTS
from neurobench.widgets.panel import save_page

PROMPT = "Ada had a ball at the barn. They sang a song."
WITH_SNAPSHOTS = [path for path in sorted(ROOT.glob("nbs/**/*.ipynb")) if "class Explorer {" in path.read_text("utf-8")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def run(tiny, folder):
    """Its tokenizer has one token that is a whole attack."""
    from neurobench.data.tokenizer import byte_tokenizer

    (tokenizer := byte_tokenizer().backend).add_tokens([HOSTILE])
    tokenizer.save(str(folder / "tokenizer.json"))
    cfg = tiny.override({"data.tokenizer": folder / "tokenizer.json"})
    nb.train(cfg.override({"model.bank": "stateful"}), folder / "runs/other", progress=False)
    return nb.train(cfg, folder / "runs/first", progress=False)


@pytest.fixture(scope="module")
def address(folder):
    with lab_server(folder) as started:
        yield started


@pytest.fixture
def notebook(page, address, folder, run, request):
    def start(source):
        name = write_notebook(
            folder / f"{request.node.originalname}.ipynb", [f"import neurobench as nb\npanel = {source}\npanel"]
        )
        run_notebook(page, address.format(name))
        expect(page.locator(".neurobench[data-drawn]").first).to_be_visible(timeout=60_000)
        return page.locator(".neurobench")

    return start


def assert_shows(panel, traced, layer, signal, cursor, picked):
    """The cursor, the picked neurons' values, the loss and the prediction are those of `traced`."""
    expect(panel).to_have_attribute("data-drawn", f"{layer}/{signal}")
    expect(panel).to_have_attribute("data-cursor", str(cursor))
    assert panel.locator(".strip .current").text_content() == traced.tokens[cursor]
    shown = [float(text) for text in panel.locator(".legend output").all_text_contents()]
    assert shown == pytest.approx(traced[layer, signal][cursor, picked].tolist(), rel=6e-3)
    assert float(panel.locator(".readout").text_content().split()[-1]) == pytest.approx(
        traced.loss[cursor].item(), rel=6e-3
    )
    percents = [float(text.split()[-1].rstrip("%")) for text in panel.locator(".next output").all_text_contents()]
    assert max(percents) == pytest.approx(100 * traced.next_tokens(cursor).probability.iloc[0], abs=0.06)


def test_scrub_pick_switch_and_intervene(page, notebook, run):
    panel, traced = notebook(f"nb.explore('runs/first', {PROMPT!r}, sort='index')"), nb.trace(run, PROMPT)
    heatmap, length = panel.locator(".heatmap canvas"), len(PROMPT)
    heatmap.click(position=cell(panel, 7, 40, length, 64))
    heatmap.click(position=cell(panel, 9, 3, length, 64), modifiers=["Shift"])
    assert_shows(panel, traced, 0, "state", 9, [40, 3])
    assert float(panel.locator(".tip").text_content().split()[-1]) == pytest.approx(
        traced[0, "state"][9, 3].item(), rel=6e-3
    )
    expect(panel.locator(".card .contexts li")).to_have_count(5)
    cost = nb.analysis.ablate_neurons(run, 0, [3], max_tokens=8192).cost[3]
    assert float(panel.locator(".card dd").last.text_content().split()[0]) == pytest.approx(cost, rel=6e-3, abs=1e-6)

    for key in ("ArrowRight", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    assert_shows(panel, traced, 0, "state", 10, [40, 3])
    heatmap.drag_to(
        heatmap, source_position=cell(panel, 2, 9, length, 64), target_position=cell(panel, 30, 9, length, 64)
    )
    assert_shows(panel, traced, 0, "state", 30, [40, 3])
    slide(panel.get_by_label("cursor"), 42)
    panel.get_by_label("play").click()
    assert_shows(panel, traced, 0, "state", 44, [40, 3])

    choose(panel.get_by_label("layer"), "1")
    assert_shows(panel, traced, 1, "state", 44, [40, 3])
    panel.locator(".strip span").nth(12).click()
    choose(panel.get_by_label("intervention"), "clamp")
    type_in(panel.get_by_label("clamp to"), "3")
    panel.get_by_role("button", name="Apply").click()
    effect = nb.intervene(run, PROMPT, nb.Intervention("clamp", 1, [40, 3], 12, 3))
    expect(panel.locator(".effect")).to_contain_text("total loss")
    assert float(panel.locator(".effect").text_content().split()[-2]) == pytest.approx(effect.loss_change, rel=6e-3)
    slide(panel.get_by_label("cursor"), 20)
    assert_shows(panel, effect.after, 1, "state", 20, [40, 3])
    panel.get_by_label("show the difference").check()
    assert float(panel.locator(".legend output").first.text_content()) == pytest.approx(
        3 - traced[1, "state"][20, 40].item(), rel=6e-3
    )
    panel.get_by_role("button", name="Clear").click()
    expect(panel.locator(".effect")).to_contain_text("Acts at the cursor")

    for kind, scope, change in [
        ("zero", "the whole layer", nb.Intervention("zero", 1, None, 20)),
        ("mean", "the picked neurons", nb.Intervention("mean", 1, [40, 3], 20)),
        ("freeze", "the whole layer", nb.Intervention("freeze", 1, None, 20)),
        ("patch", "the whole layer", nb.Intervention("patch", 1, None, 20, PROMPT[::-1])),
    ]:
        choose(panel.get_by_label("intervention"), kind)
        choose(panel.get_by_label("scope"), scope)
        if change.value:
            enter(panel.get_by_label("patch from"), change.value)
        else:
            press(panel, "Apply")
        expect(panel.locator(".effect")).to_contain_text(f"{change}, in state")
        shown = float(panel.locator(".effect").text_content().split()[-2])
        assert shown == pytest.approx(nb.intervene(run, PROMPT, change).loss_change, rel=6e-3)
    press(panel, "Clear")
    expect(panel.locator(".effect")).to_contain_text("Acts at the cursor")

    choose(panel.get_by_label("checkpoint"), "4")
    choose(panel.get_by_label("signal"), "decay")
    assert_shows(panel, nb.trace(run, PROMPT, step=4), 1, "decay", 20, [40, 3])


@pytest.fixture(params=["live", "saved"])
def explorer(request, page, run, tmp_path):
    """The explorer of `decay`, in JupyterLab and as a saved page."""
    if request.param == "live":
        return request.getfixturevalue("notebook")(f"nb.explore('runs/first', {PROMPT!r}, signal='decay')")
    page.goto(nb.explore(run, PROMPT, signal="decay").save(tmp_path / "saved.html").as_uri())
    return page.locator(".neurobench")


def test_every_control_of_the_view(page, explorer, run):
    traced = nb.trace(run, PROMPT)
    check_sorting_colours_and_zoom(page, explorer, traced[0, "decay"])
    check_cursor_keys_and_neurons_box(page, explorer, traced)


def check_cursor_keys_and_neurons_box(page, panel, traced):
    box = panel.get_by_label("neurons", exact=True)
    enter(box, "7, 21 7")
    panel.locator(".strip span").nth(15).click()
    for key, cursor in {"PageDown": 25, "ArrowLeft": 24, "PageUp": 14, "End": 44, "Home": 0, "ArrowRight": 1}.items():
        page.keyboard.press(key)
        expect(panel).to_have_attribute("data-cursor", str(cursor))
    assert_shows(panel, traced, 0, "decay", 1, [7, 21])

    box.click()
    for key in ("End", "ArrowLeft", "Backspace", "3"):  # they move the caret, and not the cursor
        page.keyboard.press(key)
    panel.locator(".strip span").nth(5).click()  # leaving the box picks too, and the click still counts
    assert_shows(panel, traced, 0, "decay", 5, [7, 31])
    enter(box, "seven")
    expect(panel.locator(".message")).to_contain_text("whole numbers from 0 to 63")
    enter(box, "")
    expect(panel.locator(".message")).to_be_hidden()
    assert_shows(panel, traced, 0, "decay", 5, [])

    (slider := panel.get_by_label("cursor")).click()
    expect(panel).to_have_attribute("data-cursor", "22")
    slider.press("End")
    panel.get_by_label("play").press("Space")  # from the end, it starts again
    expect(panel).to_have_attribute("data-cursor", re.compile(r"^[123]?\d$"))
    page.keyboard.press("Space")
    expect(panel.get_by_label("play")).to_have_text("▶")

    panel.get_by_label("layer").focus()
    for key in ("ArrowDown", "Tab", "ArrowDown", "ArrowDown"):  # each redraws, and the focus stays
        page.keyboard.press(key)
    expect(panel).to_have_attribute("data-drawn", "1/state")
    expect(panel.get_by_label("signal")).to_be_focused()


def check_sorting_colours_and_zoom(page, panel, decay):
    heatmap, length = panel.locator(".heatmap canvas"), len(PROMPT)
    for sort, key in {"half-life": decay.log().mean(0), "selectivity": decay.std(0)}.items():
        choose(panel.get_by_label("sort"), sort)
        heatmap.hover(position=cell(panel, 5, 1, length, 64))
        expect(panel.locator(".tip")).to_contain_text(f"neuron {key.argsort(descending=True)[1]} ")
    choose(panel.get_by_label("sort"), "index")
    pixel = "(canvas, {x, y}) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data].slice(0, 3)"
    for place, colour in ((decay.argmax(), [253, 231, 37]), (decay.argmin(), [68, 1, 84])):
        assert heatmap.evaluate(pixel, cell(panel, *divmod(int(place), 64), length, 64)) == colour
    panel.get_by_label("zoom in on neurons").click()
    heatmap.hover(position=cell(panel, 5, 0, length, 32))
    expect(panel.locator(".tip")).to_contain_text(re.compile("neuron 1[67] "))
    press(panel, "zoom out on neurons")

    def corner():
        """The neuron and token at the bottom right."""
        heatmap.hover(position=cell(panel, 199, 199, 200, 200))
        return [int(number) for number in re.findall(r"\d+", panel.locator(".tip").text_content())[:2]]

    assert corner() == [63, 44]
    press(panel, "zoom in on tokens")
    assert corner() == [63, 22]
    press(panel, "zoom out on tokens")
    for key, expected in (("Control", [44, 44]), ("Shift", [44, 30])):
        heatmap.hover(position=cell(panel, 0, 0, length, 64))
        page.keyboard.down(key)
        page.mouse.wheel(0, -100)
        page.keyboard.up(key)
        assert corner() == expected


def test_scrubbing_sends_nothing_and_the_selection_is_shared_with_python(page, notebook, run):
    sent = []
    page.clock.install()
    page.on(
        "websocket",
        lambda socket: socket.on("framesent", lambda frame: b"comm_msg" in bytes(frame) and sent.append(frame)),
    )
    panel = notebook(f"nb.explore('runs/first', {PROMPT!r})")
    sent.clear()
    page.clock.pause_at(time.time() + 60)  # so that a slow machine's gaps between keys are no rest
    slide(panel.get_by_label("cursor"), 29)
    assert panel.get_attribute("data-cursor") == "29" and not sent
    page.clock.resume()
    page.wait_for_timeout(1000)
    assert len(sent) == 1 and ask_kernel(page, "panel.cursor") == 29, "one message, after the cursor has come to rest"
    ask_kernel(page, "0", "panel.layer, panel.neurons, panel.cursor = 1, [5], 8")
    assert_shows(panel, nb.trace(run, PROMPT), 1, "state", 8, [5])


def test_bad_input_gives_a_message_and_the_panel_goes_on(page, notebook, run):
    panel = notebook(f"nb.explore('runs/first', {PROMPT!r}, neurons=[2], cursor=3)")
    message, prompt = panel.locator(".message"), panel.get_by_label("prompt")
    cells = page.locator(".jp-Notebook .jp-Cell").count()
    enter(prompt, "")
    expect(message).to_contain_text("the prompt is empty")
    page.keyboard.insert_text("a" * 3000)  # as pasting does
    press(panel, "Run")
    expect(message).to_contain_text("has 3,000 tokens")
    expect(prompt).to_have_value("a" * 3000)
    enter(prompt, PROMPT)
    expect(message).to_be_hidden()

    type_in(prompt, SHORTCUTS)
    prompt.press("Shift+Enter")
    compose(prompt, "猫")
    expect(prompt).to_have_value(f"{SHORTCUTS}\n猫")
    prompt.press("Home")
    prompt.press("Delete")
    prompt.press("ControlOrMeta+z")
    expect(prompt).to_have_value(f"{SHORTCUTS}\n猫")
    for control in (panel.get_by_role("button", name="Run"), panel.get_by_label("layer"), panel.get_by_label("cursor")):
        control.press_sequentially("bbx")
    assert ask_kernel(page, "panel.prompt") == PROMPT and page.locator(".jp-Notebook .jp-Cell").count() == cells
    enter(panel.get_by_label("neurons", exact=True), "64")
    expect(message).to_contain_text("from 0 to 63")
    for code, expected in {
        "layer = 7": "no layer 7",
        "cursor = 999": "no token 999",
        "checkpoint = 5": "no checkpoint",
    }.items():
        ask_kernel(page, "0", f"panel.{code}")
        expect(message).to_contain_text(expected)
    assert_shows(panel, nb.trace(run, PROMPT), 0, "state", 3, [2])

    enter(prompt, f"Ben{HOSTILE} sat")
    expect(message).to_be_hidden()
    assert_shows(panel, nb.trace(run, f"Ben{HOSTILE} sat"), 0, "state", 3, [2])
    assert panel.locator(".strip .current").text_content() == HOSTILE and panel.locator("img").count() == 0

    page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
    expect(panel).to_have_class(re.compile("dark"))


def test_two_runs_side_by_side_share_cursor_and_prompt(page, notebook, run):
    left, right = notebook(f"nb.explore(['runs/first', 'runs/other'], {PROMPT!r}, neurons=[1])").all()
    enter(right.get_by_label("prompt"), "Gus had a top")
    expect(left.locator(".strip span")).to_have_count(13)
    slide(left.get_by_label("cursor"), 6)
    for panel, path in ((left, run.path), (right, run.path.with_name("other"))):
        assert_shows(panel, nb.trace(path, "Gus had a top"), 0, "state", 6, [1])


def test_the_training_panel_follows_a_job_and_the_table_lists_it(page, notebook, tiny, folder):
    panels = notebook("__import__('ipywidgets').VBox([nb.watch('runs/job'), table := nb.browse('runs')])")
    expect(panels.first).to_contain_text("Waiting for a run")
    assert cli("train", *words(TINY | {"data.source": tiny.data.source}), "--out", folder / "runs/job").returncode == 0
    expect(panels.first).to_contain_text("finished · step 12 of 12")
    expect(panels.first).to_have_attribute("data-histograms", "2")
    press(panels.last, "Refresh")
    check_the_table(page, panels.last)
    assert ask_kernel(page, "table.run.path.name", "table.save('table.html')") == "job"
    page.goto((folder / "table.html").as_uri())
    check_the_table(page, page.locator(".neurobench"))


def check_the_table(page, table):
    names = table.locator("td:first-child")
    expect(names).to_have_text(["first", "job", "other"])
    table.get_by_role("cell", name="other", exact=True).click()
    expect(table.locator(".selected")).to_contain_text("stateful")
    table.locator("th", has_text="bank").click()
    page.keyboard.press("Enter")
    expect(names).to_have_text(["other", "first", "job"])
    table.locator("tbody tr").nth(1).press("Tab")
    page.keyboard.press("Enter")
    expect(table.locator(".selected td").first).to_have_text("job")


def test_the_starter_notebook_does_what_its_text_says(page, address, folder):
    run_notebook(page, address.format("neurobench-start.ipynb"))
    expect(panel := page.locator(".neurobench[data-drawn='0/state']")).to_be_visible(timeout=180_000)
    expect(page.locator(".neurobench[data-drawn=training]")).to_contain_text("finished")
    tokens = panel.locator(".strip span")

    def chances_of_drum():
        tokens.last.click()
        shown = panel.locator(".next > div", has_text="drum").locator("output").text_content()
        return [float(percent) for percent in re.findall(r"[\d.]+", shown)]

    assert chances_of_drum()[0] > 90
    tokens.filter(has_text="lake").click()
    press(panel, "Apply")
    expect(panel.locator(".effect")).to_contain_text("zero all neurons of layer 0")
    before, after = chances_of_drum()
    assert before > 90 and after < 33

    press(panel, "Clear")
    panel.locator(".heatmap canvas").click()
    expect(panel.locator(".card .contexts li")).to_have_count(5)
    press(panel, "Apply")
    expect(panel.locator(".effect")).to_contain_text("zero neurons ")
    choose(panel.get_by_label("scope"), "the whole layer")
    press(panel, "Apply")
    expect(panel.locator(".effect")).to_contain_text("zero all neurons")
    expect(page.locator(".jp-OutputArea table")).to_contain_text("drum")

    ask_kernel(page, "0", "panel.save('story.html')")
    page.goto((folder / "story.html").as_uri())
    tokens.last.click()
    expect(panel.locator(".next")).to_contain_text("→")


def test_snapshots_take_keys_in_a_notebook(page, notebook, run):
    left, right = notebook(f"nb.explore(['runs/first', 'runs/other'], {PROMPT!r}).snapshot()").all()
    enter(left.get_by_label("neurons", exact=True), "5")
    left.locator(".strip span").nth(3).click()
    page.keyboard.press("ArrowRight")
    choose(left.get_by_label("signal"), "gate")
    assert_shows(left, nb.trace(run, PROMPT), 0, "gate", 4, [5])
    expect(right).to_have_attribute("data-cursor", "4")


def test_a_saved_panel_holds_no_path_of_the_machine(tiny, text_file, tmp_path, monkeypatch):
    private = tmp_path / "private"
    private.mkdir()
    corpus = shutil.copy(text_file, private / "corpus.txt")
    run = nb.train(tiny.override({"data.source": corpus}), private / "runs/first", progress=False)
    (shutil.copytree(run.path, private / "runs/broken") / "config.json").write_text("{")
    corpus.unlink()
    monkeypatch.setenv("XDG_CACHE_HOME", str(private / "empty cache"))
    explorer, table = nb.explore(run.path, PROMPT, neurons=[1]), nb.browse(private / "runs")
    assert str(private) in str(explorer.cards) and all(str(private) in str(row) for row in table.rows)
    watching = [nb.watch(run), nb.watch(private / "later")]
    for panel in [explorer, table, *watching, nb.browse(private / "none"), nb.talk(run), nb.explore([run, run], "a")]:
        assert "private" not in panel.snapshot().data + panel.save(tmp_path / "saved.html").read_text()
        panel.close()


def test_a_narrower_signal_drops_the_picks_it_lacks_and_an_intervention_stays_where_it_was(tiny, tmp_path):
    run = nb.train(tiny.override({"model.bank": "moe"}), tmp_path / "run", progress=False)
    panel = nb.explore(run, PROMPT, signal="hidden", neurons=[2, 40], intervention={"kind": "zero", "layer": 0})
    cost = panel.effect.loss_change
    panel.signal = "routing"
    assert (panel.message, panel.neurons, panel.effect.loss_change) == ("", [2], cost)
    assert "routing" in panel.cards["0/2"]["note"]


def test_saved_panels_and_reports_work_with_no_network(page, run, tmp_path):
    requested, prompt = [], f"Ada{HOSTILE} had a ball"
    page.context.set_offline(True)
    page.on("request", lambda request: requested.append(request.url))
    explorer, panel = nb.explore(run, prompt, neurons=[4], title=HOSTILE), page.locator(".neurobench")
    page.goto(explorer.save(tmp_path / "a b.html").as_uri())
    slide(panel.get_by_label("cursor"), 3)
    assert_shows(panel, nb.trace(run, prompt), 0, "state", 3, [4])
    expect(panel.locator(".card .contexts li")).to_have_count(5)
    choose(panel.get_by_label("layer"), "1")
    choose(panel.get_by_label("signal"), "gate")
    assert_shows(panel, nb.trace(run, prompt), 1, "gate", 3, [4])
    page.emulate_media(color_scheme="dark")
    expect(panel).to_have_class(re.compile("dark"))

    (report := Report("report")).add(neurons.explorer(Study({("first", 0): run}, "first")))
    alone = [nb.explore(run, prompt, parts=[part]) for part in PARTS]
    saved = [
        each.save(tmp_path / f"{index}.html")
        for index, each in enumerate([*alone, nb.watch(run), nb.browse(run.path.parent)])
    ]
    for path in [*saved, nb.explore([run, run]).save(tmp_path / "pair.html"), report.save(tmp_path / "report.html")]:
        page.goto(path.as_uri())
        expect(panel.last).to_have_attribute("data-drawn", re.compile("."))
    assert all(url.startswith("file:") for url in requested)


@pytest.mark.parametrize("path", WITH_SNAPSHOTS, ids=lambda path: path.stem)
def test_the_snapshots_that_notebooks_hold_take_keys(page, path, tmp_path):
    """A snapshot has a copy of the panel's code, which no change to the source reaches."""
    outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]
    body = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    page.goto(save_page(tmp_path / "snapshots.html", "snapshots", body).as_uri())
    enter(page.get_by_label("neurons", exact=True).first, "5")
    expect(page.locator(".legend").first).to_contain_text("neuron 5:")


def test_the_synapse_and_expert_views_follow_the_selection(notebook, page, tiny, folder, tmp_path):
    bio = nb.train(tiny.override({"model.attention": "synaptic", "model.bank": "moe"}), folder / "bio", progress=False)
    traced = nb.trace(bio, prompt := "Ada had a ball at the barn.")

    def check(panel, layer, head, query):
        choose(panel.get_by_label("layer"), layer)
        expect(panel).to_have_attribute("data-drawn", f"{layer}/hidden")
        choose(panel.get_by_label("head"), head)
        slide(panel.get_by_label("cursor"), query)
        lag = int(traced[layer, "attention_rested"][query, head].argmax())
        numbers = [f"{traced[layer, name][query, head, lag]:.3g}" for name in ("rrp", "attention", "attention_rested")]
        shown = "key {} .*: pool {}, attention {}, without fatigue {}$".format(query - lag, *numbers)
        expect(panel.locator(".strongest")).to_have_text(re.compile(shown))

    live = notebook(f"nb.explore('bio', {prompt!r})")
    check(live, 0, 0, 9)
    check(live, 1, 1, 22)
    live.get_by_role("img", name="pools over time").click()
    expect(live).to_have_attribute("data-cursor", "13")

    live.locator(".routed span").nth(4).click()
    first, second = traced[1, "routing"][4].topk(2).indices.tolist()
    expect(live.locator(".gates")).to_have_text(re.compile(f"expert {first} .*expert {second} "))
    choose(live.get_by_label("signal"), "routing")
    expect(live).to_have_attribute("data-drawn", "1/routing")
    enter(live.get_by_label("neurons", exact=True), first)
    press(live, "Apply")
    expect(live.locator(".gates")).to_have_text(re.compile(rf"^goes to expert {second} \S+$"))
    live.locator(".experts tbody tr").first.press("Enter")
    expect(live.locator(".experts .selected")).to_have_count(1)

    page.goto(nb.explore(bio, prompt).save(tmp_path / "bio.html").as_uri())
    check(page.locator(".neurobench"), 1, 1, 20)


def test_the_panel_benchmark_runs(browser, tmp_path):
    result = cli("bench", "panel", "--small", "--out", tmp_path / "figures.json")
    assert result.returncode == 0, result.stderr
    _machine, rows = json.loads((tmp_path / "figures.json").read_text()).values()
    assert [row["action"] for row in rows] == ["scrub, 32 tokens", "new prompt, 16 tokens", "intervention, 16 tokens"]
