"""A job, its folder and its filed command are the same job; a kernel that dies is one line."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from helpers import PLUGIN, ROOT, TINY, cli, words
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench.config.config import parse_assignments
from neurobench.experiments.compare.arms import design
from neurobench.experiments.search.history import Search
from neurobench.experiments.search.settings import stages
from neurobench.jobs.evaluate import EvaluateJob
from neurobench.jobs.parameters import NOTEBOOKS, SECTIONS, ConfigJob, job_class
from neurobench.jobs.runner import run_job
from neurobench.runs.files import portable, without_folders
from neurobench.site.filing import file_job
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


JOBS = sorted(file.name.removesuffix(".ipynb") for file in NOTEBOOKS.iterdir() if file.name.endswith(".ipynb"))


def declared_cell(name):
    """The parameter cell that a job's class calls for."""
    job = job_class(name)
    declared = [key for cls in job.__mro__ for key in vars(cls).get("__annotations__", {})]
    lines = ["from types import SimpleNamespace", ""]
    for key in sorted(job.model_fields, key=declared.index):
        field = job.model_fields[key]
        default = ",".join(field.default) if isinstance(field.default, list) else field.default
        value = json.dumps(default) if isinstance(default, str) else repr(default)
        lines.append(f"{key} = {value}  # {field.description}")
    for section in SECTIONS if issubclass(job, ConfigJob) else ["data"]:
        lines.append(f"{section} = SimpleNamespace()  # takes `-p {section}.KEY VALUE`")
    return "\n".join(lines)


def stored_cell(name):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", nbformat.NO_CONVERT)
    return next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))


@pytest.mark.parametrize("name", JOBS)
def test_a_notebook_lists_every_parameter_of_its_job(name):
    cell = stored_cell(name)
    assert cell.source == declared_cell(name), f"the cell should be:\n{declared_cell(name)}"
    assert _parameters([cell]).keys() == job_class(name).model_fields.keys()
    import papermill

    # It cannot parse a line whose comment has an equals sign.
    assert papermill.inspect_notebook(str(NOTEBOOKS / f"{name}.ipynb")).keys() >= job_class(name).model_fields.keys()


def test_an_evaluation_that_recorded_its_full_path_and_fewer_options_may_be_repeated(finished, tmp_path):
    job = EvaluateJob.of({"run": str(finished.path), "out": str(tmp_path)})
    request = {key: value for key, value in job.options.items() if value is not None}
    (tmp_path / "evaluation.json").write_text(json.dumps({"request": request}))
    job.check()
    with pytest.raises(nb.NeurobenchError, match="not this evaluation's"):
        job.model_copy(update={"step": 0}).check()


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


@pytest.fixture
def project(tmp_path, text_file, monkeypatch):
    """A working directory, with a corpus and a plugin in a folder beside it."""
    (private := tmp_path / "private R&D").mkdir()
    shutil.copy(text_file, private / "x.txt")
    (private / "mine.py").write_text(f"{PLUGIN}\nTABLE = {str(private / 'table.pt')!r}\n")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return private


def assert_no_paths(private, *files):
    assert files
    for file in files:
        found = re.findall(f".{{0,60}}(?:private R|{private.parent.name}|{ROOT}).{{0,60}}", file.read_text("latin-1"))
        assert not found, file


def passed_on(folder):
    patterns = ["report.html", "*.csv", "results.jsonl", "table.*", "evaluation.json", "figures/*"]
    return [file for pattern in patterns for file in folder.glob(pattern)]


def test_a_filed_comparison_names_no_folder_and_its_command_gives_the_same_study(project):
    broken = PLUGIN.replace("leaky", "broken").replace(
        "drive = self", "assert not self.training or x.is_meta or len(x) != 4, TABLE\n        drive = self"
    )
    with (project / "mine.py").open("a") as file:
        file.write(broken)
    arms = ARMS | {"leaky": {"model.bank": "leaky"}, "broken": {"model.bank": "broken"}}
    files = {"data.source": f"../{project.name}/x.txt", "plugin": f"../{project.name}/mine.py"}
    options = {"arms": arms, "seeds": (1, 2), "workers": 0, "out": str(project / "study")}
    folder = run_job("compare", TINY | files | options)
    page = file_job(folder)
    assert "table.pt" in (folder / "results.csv").read_text() and "x.txt" in (folder / "report.html").read_text("utf-8")
    assert_no_paths(project, page, *passed_on(folder))

    for name in ("x.txt", "mine.py"):
        shutil.copy(project / name, name)
    again = subprocess.run(command_on(page).replace("neurobench", f"{sys.executable} -m neurobench", 1), shell=True)
    assert again.returncode == 0
    assert Path("study/table.md").read_text("utf-8") == (folder / "table.md").read_text("utf-8")


def test_training_and_evaluation_name_no_folder(project, finished, monkeypatch):
    parent = shutil.copytree(finished.path, project / "parent")
    settings = {key: value for key, value in TINY.items() if key.startswith("train.")}
    files = {"train.init_from": str(parent), "data.source": str(project / "x.txt"), "out": f"../{project.name}/child"}
    child = run_job("train", settings | files)
    assert_no_paths(project, file_job(child), *passed_on(child))

    request = {"run": str(child), "source": str(project / "x.txt"), "include": "none", "out": "scores"}
    scores = run_job("evaluate", request).resolve()
    EvaluateJob.of(request).check()
    with pytest.raises(nb.NeurobenchError, match="not this evaluation's"):
        EvaluateJob.of(request | {"source": "/elsewhere/x.txt"}).check()
    monkeypatch.chdir(project.parent)
    page = file_job(scores)
    assert "## Settings" in page.read_text("utf-8")
    assert_no_paths(project, page, *passed_on(scores))


def test_a_search_under_plain_papermill_is_filed_as_the_same_search(project):
    given = {
        "overrides": TINY | {"data.source": f"../{project.name}/x.txt"},
        "space": SPACE,
        "out": str(folder := project / "search"),
    }
    given |= {"evaluations": 5, "population": 4, "seeds": 2, "gate": False, "workers": 0}
    (project / "given.yaml").write_text(json.dumps(given))
    papermill = [sys.executable, "-m", "papermill", ROOT / "papermill_runs/tune.ipynb", "done.ipynb"]
    subprocess.run([*papermill, "-f", project / "given.yaml"], check=True, capture_output=True)
    page = file_job(folder, notebook=Path("done.ipynb"))
    assert_no_paths(project, page, *passed_on(folder))
    job = job_of(command_on(page))
    assert list(stages(job.config(), job.space)["stage1"]) == list(SPACE)


def test_a_searchs_table_names_no_folder_in_its_errors(project):
    folder = shutil.copytree(ROOT / "tests/searches/format-1", project / "search")
    runs = [{"arm": "winner", "error": f"cannot read {project / 'table.pt'}"}, {"arm": "defaults", "error": None}]
    (folder / "result.json").write_text(json.dumps({"runs": runs}))
    Search(folder).save()
    assert "winner,cannot read table.pt" in (folder / "results.csv").read_text()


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
