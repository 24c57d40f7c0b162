"""Filing jobs, and the site that Quarto makes of them, in Chromium with no network."""

import html
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import nbformat
import pytest
from gestures import HOSTILE, cell
from helpers import PLUGIN, ROOT, TINY, cli, contents
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from playwright.sync_api import expect

import neurobench as nb
from neurobench.jobs.runner import run_job
from neurobench.markup import plain
from neurobench.site.contents import lab_site, manual_site
from neurobench.site.filing import file_job
from neurobench.site.rendering import render

TITLE = f'{HOSTILE} {{{{< env HOME >}}}} $a$ *b* `c` "d" | @é'
NOTE = """# Notes

> By hand.

$$h_t = a_t h_{t-1}$$

[The rows](my%20rows.csv), [a lost page](lost.ipynb) and [a lost heading](../reference/settings.html#lost).

```sh
echo {{< env HOME >}}
```
"""


@pytest.fixture(scope="module")
def job(text_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("R&D é")
    (folder / "mine.py").write_text(PLUGIN)
    source = shutil.copy(text_file, folder / "{{< env HOME >}} <b>.txt")
    settings = TINY | {"data.source": str(source), "model.bank": "leaky"}
    return run_job("train", settings | {"plugin": str(folder / "mine.py"), "out": str(folder / "first")})


@pytest.fixture
def copy(job, tmp_path):
    return Path(shutil.copytree(job, tmp_path / "copy"))


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126) | st.sampled_from("é猫\n"), max_size=20))
def test_any_text_is_shown_as_it_is(text):
    rendered = MarkdownIt("js-default", {"html": True}).render(plain(text + "x"))
    shown = re.fullmatch("<p>([^<]*)</p>\n", rendered)
    assert shown and html.unescape(shown[1]) == text + "x"


def test_a_page_has_the_results_settings_and_provenance_but_no_folder(job, tmp_path):
    filed, run = file_job(job, lab=tmp_path), nb.Run(job)
    nbformat.validate(notebook := nbformat.read(filed, 4))
    text = html.unescape("\n".join(each.source for each in notebook.cells))
    assert re.fullmatch(r"\d{4}-\d\d-\d\d-first.ipynb", filed.name) and f"{run.scores['loss']:.4f}" in text
    assert all(f"| {key} " in text for key in run.config.flat()) and re.search(r"\| model.keep +\| 0.8 +\|", text)
    assert run.provenance["data_fingerprint"] in text and "class Leaky" in text and f"plugin={filed.stem}.py" in text
    assert not any(str(path) in filed.read_text("utf-8") for path in (job.parent.parent, ROOT, "R&D", "R&amp;D"))


OTHER_PARTS = """
@nb.register_attention("average")
class Average(nb.Attention):
    class Settings(nb.Settings):
        hold: float = nb.setting(0.5, "Share held", ge=0, lt=1)

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.mix = self.linear(shape.d_model, shape.d_model)

    def forward(self, x, state, span):
        return self.recur(x.new_tensor(self.settings.hold), self.mix(x), state, span)


@nb.register_task("parity")
def parity(rng, bits: int = 10):
    drawn = rng.integers(2, size=bits)
    return [*drawn, "=", drawn.sum() % 2], [False] * (bits + 1) + [True]


@nb.register_metric("doubled", better="lower")
def doubled(run):
    return 2 * run.scores["loss"]
"""


def test_a_filed_command_runs_in_a_fresh_process_once_the_plugin_and_the_job_are_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(PLUGIN + OTHER_PARTS)
    settings = {key: value for key, value in TINY.items() if key != "data.tokenizer"}
    settings |= {"data.source": "parity", "data.documents": 200, "train.steps": 3}
    arms = {"bank": {"model.bank": "leaky,relu2"}, "attention": {"model.attention": "softmax,average"}}
    options = {"arms": arms, "seeds": 1, "workers": 0, "metric": "doubled", "plugin": "mine.py", "out": "study"}
    filed = file_job(run_job("compare", settings | options))
    results = Path("study/table.md").read_text("utf-8")
    Path("mine.py").unlink()
    shutil.rmtree("study")

    text = "\n".join(each.source for each in nbformat.read(filed, 4).cells)
    words = shlex.split(re.search("```sh\n(.*?)\n```", text, re.DOTALL)[1].replace("\\\n", ""))
    again = cli(*words[1:])
    assert again.returncode == 0, again.stderr
    assert "doubled" in results and Path("study/table.md").read_text("utf-8") == results

    listed = cli(
        "settings", "data.source=parity", "model.attention=average", "--plugin", filed.with_suffix(".py")
    ).stdout
    assert all(word in listed for word in ("data.bits", "model.hold", "Metrics (metric): doubled"))
    reference = lab_site(filed.parent).pages["reference/settings.md"].body
    assert all(f"`{word}`" in reference for word in ("data.bits", "model.hold", "model.keep", "doubled"))


def test_a_page_that_was_written_in_is_replaced_only_on_request(job, tmp_path):
    filed = file_job(job, "../A title", lab=tmp_path)
    assert filed.parent == tmp_path and file_job(job, "../A title", lab=tmp_path) == filed
    filed.write_text("mine")
    with pytest.raises(nb.NeurobenchError, match="exists and differs"):
        file_job(job, "../A title", lab=tmp_path)
    assert filed.read_text() == "mine"
    assert file_job(job, "../A title", lab=tmp_path, replace=True).read_text("utf-8") != "mine"


def test_papermills_own_notebook_may_lie_anywhere(copy, tmp_path):
    done = (copy / "train.ipynb").rename(tmp_path / "done.ipynb")
    with pytest.raises(nb.NeurobenchError, match="--notebook"):
        file_job(copy, lab=tmp_path / "lab")
    assert file_job(copy, lab=tmp_path / "lab", notebook=done).exists()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("status.json", "finished", "interrupted", "interrupted, with a checkpoint"),
        ("provenance.json", '"time": "2', '"time": "3', "has been trained since"),
        ("train.ipynb", '"exception": null', '"exception": true', "did not run to its end"),
        ("train.ipynb", '"papermill"', '"other"', "not a notebook that papermill executed"),
        ("train.ipynb", "{", "", "train.ipynb"),
    ],
)
def test_only_a_finished_job_is_filed(copy, tmp_path, name, old, new, message):
    (copy / name).write_text((copy / name).read_text("utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(nb.NeurobenchError, match=message):
        file_job(copy, lab=tmp_path / "lab")
    assert not (tmp_path / "lab").exists()


def test_a_site_is_not_written_over_other_files(tmp_path):
    (tmp_path / "note.md").write_text("# Mine")
    before = contents(tmp_path)
    with pytest.raises(nb.NeurobenchError, match="holds no site of ours"):
        render(lab_site(tmp_path), tmp_path)
    assert contents(tmp_path) == before


def test_the_manual_has_every_page_module_and_public_name():
    site = manual_site(ROOT)
    written = [*ROOT.glob("docs/*.md"), *ROOT.glob("nbs/guide/*.ipynb"), *(lab := list(ROOT.glob("nbs/lab/*.ipynb")))]
    assert all(site.places[path] in site.pages for path in written)
    assert all(f"({path.stem}.md)" in site.pages["nbs/lab/index.md"].body for path in lab)
    api = "".join(each.body for place, each in site.pages.items() if place.startswith("api/"))
    for path in ROOT.glob("neurobench/**/[!_]*.py"):
        assert f"`{'.'.join(path.relative_to(ROOT).with_suffix('').parts)}`" in api
    assert all(f"[`{name}`]" in api or f"`nb.{name}`" in api for name in dir(nb))
    (chapter,) = (part for part in site.sidebar if part.get("section") == "Mechanisms")
    assert {"layers", "experts", "synapses.release"} <= {part["section"] for part in chapter["contents"]}
    assert all(folder in site.places for folder in ROOT.glob("nbs/**/[0-9][0-9]_*/") if any(folder.glob("*.ipynb")))
    assert all(f"`{row.switch}`" in site.pages["reference/mechanisms.md"].body for row in nb.mechanisms().values())


def test_a_lab_reads_and_scrubs_in_a_browser_with_no_network(job, page, tmp_path):  # noqa: F811
    if not shutil.which("quarto") and not os.environ.get("CI"):
        pytest.skip("no Quarto on the PATH; `make docs` installs it")
    filed, out = file_job(job, TITLE, f"```{{python}}\n{TITLE}", lab := tmp_path / "my lab"), tmp_path / "site"
    (lab / "notes.md").write_text(NOTE)
    (lab / "my rows.csv").write_text("a,b")
    faults = render(lab_site(lab), out)
    assert [fault.rpartition("/")[2] for fault in faults] == [
        "notes.html: lost.ipynb leads nowhere",
        "settings.html#lost names no heading",
    ]
    searched = json.loads((out / "search.json").read_text("utf-8"))
    assert not any("<img" in entry["title"] + entry["text"] for entry in searched)
    assert not any(f" {Path.home()} " in path.read_text("utf-8") for path in out.rglob("*.html"))

    requested = []
    page.context.set_offline(True)
    page.on("request", lambda request: requested.append(request.url))
    page.goto((out / "index.html").as_uri())
    page.locator("main").get_by_role("link", name="Notes").click()
    expect(page.locator("math[display=block] msub").first).to_be_visible()
    expect(page.locator("main pre")).to_have_text("echo {{< env HOME >}}")
    page.locator("#quarto-sidebar").get_by_role("link", name=TITLE).click()
    expect(page.locator("h1.title").last).to_have_text(TITLE)
    assert page.url.endswith(f"{filed.stem}.html") and "{{< env HOME >}} <b>.txt" in page.locator("main").text_content()

    panel = page.locator(".neurobench[data-drawn]")
    panel.wait_for()
    tokens = panel.locator(".strip span").all_text_contents()
    panel.locator(".heatmap canvas").click(position=cell(panel, 7, 0, len(tokens), 1))
    expect(panel).to_have_attribute("data-cursor", "7")
    before = panel.locator(".readout").text_content()
    page.keyboard.press("ArrowRight")
    expect(panel).to_have_attribute("data-cursor", "8")
    assert panel.locator(".strip .current").text_content() == tokens[8]
    assert panel.locator(".readout").text_content() != before
    assert all(url.startswith(("file:", "data:")) for url in requested)
