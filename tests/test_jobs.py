"""A job, its folder and its filed command are the same job; a kernel that dies is one line."""

import json
import os
import re
import shlex
from pathlib import Path

import nbformat
import pytest
from helpers import PLUGIN, TINY, cli, words
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench.config.arms import design
from neurobench.config.core import parse_assignments
from neurobench.config.spaces import stages
from neurobench.jobs.parameters import NOTEBOOKS, job_class
from neurobench.runs.paths import portable, without_folders
from neurobench.site.record import _parameters, command_for

ARMS = {"swiglu": {"model.bank": "swiglu"}, "relu2": {"model.bank": "relu2"}}
SPACE = {"train.weight_decay": (0.01, 1, "log"), "train.lr": (1e-4, 0.1, "log")}


def job_of(command):
    _, _, name, *assignments = shlex.split(command.replace("\\\n", " "))
    return job_class(name).of(parse_assignments(assignments))


def command_on(page):
    (cell,) = (cell.source for cell in nbformat.read(page, 4).cells if cell.source.startswith("## Command"))
    return re.search("```sh\n(.*)\n```", cell, re.DOTALL)[1]


def refiled(name, parameters, folder):
    """The job of the command that is filed for a notebook which papermill gave `parameters`."""
    import papermill

    papermill.execute_notebook(str(NOTEBOOKS / f"{name}.ipynb"), folder / "done.ipynb", parameters, prepare_only=True)
    return job_of(command_for(name, _parameters(json.loads((folder / "done.ipynb").read_text())["cells"])))


def test_arms_and_sizes_keep_their_order(tmp_path):
    sizes = {"small": {"model.d_model": 16}, "large": {"model.d_model": 32}}
    job = refiled("compare", {"arms": ARMS, "sizes": sizes}, tmp_path)
    assert list(design(job.config(), job.arms, job.baseline, job.sizes)) == list(
        design(job.config(), ARMS, None, sizes)
    )


def test_a_space_keeps_its_order(tmp_path):
    job = refiled("tune", job_class("tune").of({"space": [SPACE, "neurons"]}).model_dump(mode="json"), tmp_path)
    assert list(stages(job.config(), job.space)["stage1"]) == list(SPACE)


@pytest.mark.parametrize(
    "parameters",
    [
        {"overrides": {"train": {"steps": 5, "seed": 2}}},
        {"overrides": {"train.steps": 5}, "train.steps": 7},
        {"overrides": "train.steps=5 'data.source=a; b.txt'", "train.steps": 7},
        {"overrides": '{"train.steps": 5, "data.source": "5"}'},
        {"overrides": "best.json", "train.seed": 3},
        {"overrides": {"data.source": "a.txt", "data.max_tokens": 99}, "data.max_tokens": None},
    ],
)
def test_overrides_give_the_same_config(parameters, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("best.json").write_text('{"train.steps": 5, "train.seed": 2}')
    assert refiled("train", parameters, tmp_path).config() == job_class("train").of(parameters).config()


@given(st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("a5 \n'\"=[]é", max_size=5))
def test_an_override_keeps_its_type(value):
    held = job_of(command_for("train", {"overrides": {"model.mine": value}})).overrides["model.mine"]
    assert held == value and type(held) is type(value)


def test_a_parameter_that_was_edited_in_the_notebook_is_in_the_command():
    cell = {"metadata": {"tags": ["parameters"]}, "source": "seeds = [4, 5]\ndata = SimpleNamespace()"}
    assert _parameters([cell]) == {"seeds": [4, 5]}
    with pytest.raises(nb.NeurobenchError, match="seeds is computed"):
        _parameters([cell | {"source": "seeds = list(range(5))"}])


@pytest.mark.parametrize(("name", "key", "value"), [("compare", "arms", ARMS), ("tune", "space", SPACE)])
def test_jobs_that_differ_in_order_have_different_folders(name, key, value):
    job = job_class(name).of
    assert job({key: value}).folder != job({key: dict(reversed(value.items()))}).folder
    assert job({"overrides": TINY}).folder == job({"overrides": dict(reversed(TINY.items()))}).folder


@given(st.sampled_from(["/", "~/", "../", "./../", "../../", "a/../../"]), st.text("ab é.&'", min_size=1, max_size=5))
def test_a_path_is_cut_to_its_file(start, name):
    assert portable({"key": [f"{start}private/x{name}.txt"]}) == {"key": [f"x{name}.txt"]}
    assert without_folders(f"cannot read '{start}private/x{name}.txt'") == f"cannot read 'x{name}.txt'"


def assert_ends_with_a_message(result, message):
    """nbclient logs a line of its own when a kernel dies."""
    assert result.returncode == 1 and re.fullmatch(f"(.*Kernel died.*\n)?error: {message}.*\n", result.stderr), (
        result.stderr
    )


@pytest.mark.parametrize(
    ("death", "message"),
    [
        ("os.kill(os.getpid(), 9)", "the train job's kernel was killed, as happens when memory runs out"),
        ("os._exit(3)", "the train job's kernel ended with status 3"),
        ("raise MemoryError", "the job ran out of memory"),
        ("open('absent.pt')", ".*No such file or directory: 'absent.pt'"),
    ],
)
def test_a_kernel_that_dies_is_one_line(tmp_path, death, message):
    (tmp_path / "mine.py").write_text(f"import os, sys\nif 'ipykernel' in sys.modules:\n    {death}\n{PLUGIN}")
    result = cli("run", "train", "--plugin", "mine.py", cwd=tmp_path)
    assert_ends_with_a_message(result, message)


def test_a_kernel_that_dies_as_it_starts_is_one_line(tmp_path):
    (tmp_path / "ipykernel_launcher.py").write_text("raise SystemExit(4)")
    result = cli("run", "train", cwd=tmp_path)
    assert_ends_with_a_message(result, "the train job's kernel ended with status 4")


@pytest.mark.parametrize("name", ["{a} b", "long" * 40], ids=["braces", "long"])
def test_any_tmpdir_serves(text_file, tmp_path, name):
    (scratch := tmp_path.parent / name).mkdir()
    settings = words(TINY | {"data.source": text_file, "model.bank": "relu2", "train.wandb_project": "test"})
    result = cli("run", "train", *settings, "--out", tmp_path, env=os.environ | {"TMPDIR": str(scratch)})
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
