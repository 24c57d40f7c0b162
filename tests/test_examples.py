"""The examples in the README and the manual, as they are written there. `nbdev_test` runs the guide's notebooks."""

import re
import shlex
import shutil
import tomllib

import pytest
import typer
from helpers import ROOT
from typer.testing import CliRunner

import neurobench as nb
from neurobench.cli.app import app
from neurobench.config.config import parse_assignments
from neurobench.config.presets import PRESETS
from neurobench.jobs import runner
from neurobench.jobs.parameters import job_class

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BRIEF = {"train.steps": 3, "train.batch_size": 2, "train.eval_tokens": 256, "data.documents": 300}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(script):
    """The arguments of each line that calls `neurobench`."""
    lines = (line for line in script.replace("\\\n", " ").splitlines() if line.startswith("neurobench "))
    return [shlex.split(line, comments=True)[1:] for line in lines]


def shortened(arguments):
    if arguments[0] not in ("run", "train"):
        return arguments
    brief = {"train.steps": 3, "train.batch_size": 2}
    brief |= {"seeds": 2, "workers": 0} if arguments[:2] == ["run", "compare"] else {}
    kept = [word for word in arguments if word.partition("=")[0] not in brief]
    return kept + [f"{key}={value}" for key, value in brief.items()]


@pytest.fixture
def newcomer(tmp_path, text_file, monkeypatch):
    """An empty folder but for a corpus, where every preset trains in a moment."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(text_file, "corpus.txt")
    brief = PRESETS["quick"] | BRIEF
    for name in PRESETS:
        monkeypatch.setitem(PRESETS, name, brief)


def follow(page, names):
    followed = 0
    for language, text in blocks(page):
        if language == "python":
            exec(text, names)
        for arguments in commands(text) if language == "sh" else []:
            if arguments[0] not in ("lab", "site"):  # they have tests of their own, in a browser
                result = CliRunner().invoke(app, shortened(arguments), input="One day\n", catch_exceptions=False)
                assert result.exit_code == 0, (arguments, result.output)
        followed += language in ("python", "sh")
    assert followed


def test_the_readme(newcomer, tmp_path):
    follow(ROOT / "README.md", {})
    assert list(tmp_path.glob("runs/*/report.html"))


@pytest.mark.parametrize("name", ["guide.md", "runs.md", "workbench.md"])
def test_the_manual(newcomer, name, monkeypatch):
    monkeypatch.setattr(runner, "run_job", lambda job, parameters: job_class(job).of(parameters).check())
    follow(ROOT / "docs" / name, {"nb": nb, "run": nb.train(cfg := nb.Config.load(), progress=False), "cfg": cfg})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_config_file_shown_is_accepted(page, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    program = typer.main.get_command(app)
    for language, text in blocks(page):
        if language == "toml":
            (tmp_path / "shown.toml").write_text(text, encoding="utf-8")
            nb.Config.load(tmp_path / "shown.toml")
        for name, *arguments in commands(text) if language == "sh" else []:
            given = program.commands[name].make_context(name, arguments).params
            settings = parse_assignments(given.get("words") or [])
            if any(re.search(r"runs/\S+\.json|\$", text) for text in [given.get("preset", ""), *settings.values()]):
                continue  # it reads what an earlier command wrote, or what a shell fills in
            if name == "run":
                job = job_class(given["job"]).of(settings | {"preset": given["preset"], "out": str(tmp_path / "out")})
                assert given["job"] == "evaluate" or job.config()
            elif "preset" in given:
                nb.Config.load(given["preset"], settings)


def test_the_makefile_has_every_target_that_is_named():
    named = {name for page in PAGES for name in re.findall(r"(?:^|`)make ([\w-]+)", page.read_text("utf-8"), re.M)}
    assert named and named <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_a_wheel_is_told_of_every_file_behind_a_link():
    """maturin packs the package's own files, but follows a symbolic link only for what `include` names."""
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["maturin"]["include"]
    links = [path for path in ROOT.glob("neurobench/**/*") if path.is_symlink()]
    behind = {file for link in links for file in (link.glob("[!.]*") if link.is_dir() else [link]) if file.is_file()}
    assert behind and behind <= {file for pattern in patterns for file in ROOT.glob(pattern)}
