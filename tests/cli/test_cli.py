import json
import re
import signal
import subprocess
import sys

import pytest
from helpers import PLUGIN, ROOT, TINY, assert_same_bits, cli, command, contents, wait_for, words

import neurobench as nb
from neurobench.bench.suite import BENCHMARKS, BY_NAME, run_benchmarks


@pytest.fixture
def settings(text_file):
    return words(TINY | {"data.source": text_file})


def test_train_eval_generate_and_list(settings, finished, tmp_path):
    result = cli("train", *settings, "--out", tmp_path / "run")
    assert result.returncode == 0 and "finished 12 steps" in result.stdout and "12/12" in result.stderr
    assert_same_bits(nb.Run(tmp_path / "run"), finished)
    assert json.loads(cli("eval", tmp_path / "run", "--json").stdout) == finished.scores
    assert json.loads(cli("runs", tmp_path, "--json").stdout)[0]["loss"] == finished.scores["loss"]

    session = cli("generate", tmp_path / "run", "--seed", 1, "--max-tokens", 20, input="Ada\n☃\nBen\n")
    assert session.returncode == 0 and "'☃' was not in the training text" in session.stderr
    assert all(finished.generate(prompt, 20, seed=1) in session.stdout for prompt in ("Ada", "Ben"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "train.stpes=3"], "did you mean 'train.steps'"),
        (["train", "train.steps", "3"], "not of the form key=value"),
        (["train", "--preset", "quik"], "did you mean 'quick'"),
        (["train", "--plugin", "absent.py"], "absent.py: No such file"),
        (["train", "model.d_model=500000", "data.documents=20"], "too large"),
        (["prepare", "data.source=absent.txt"], "no such file"),
        (["run", "compare", "train.lr=fast"], "train.lr"),
        (["run", "compare", "data.source=absent.txt"], "no such file"),
        (["run", "compere"], "did you mean 'compare'"),
        (["generate", "absent", "Ada"], "not a run folder"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(tmp_path, arguments, message):
    result = cli(*arguments, cwd=tmp_path)
    assert result.returncode == 1 and re.fullmatch(f"error: .*{message}.*\n", result.stderr), result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("launch", "number"),
    [
        (["train"], signal.SIGTERM),
        (["train"], signal.SIGKILL),
        (["run", "train"], signal.SIGINT),
        (["run", "train"], signal.SIGTERM),
    ],
)
def test_a_signalled_job_resumes_to_the_same_bits(tiny, text_file, tmp_path, launch, number):
    longer = {"train.steps": 300, "train.save_every": 100, "train.eval_every": 100, "model.dropout": 0.1}
    arguments = command(*launch, *words(TINY | longer | {"data.source": text_file}), "--out", tmp_path / "run")
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: (tmp_path / "run/checkpoints/step-0000100").exists(), process)
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
    run = nb.Run(tmp_path / "run")
    assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number) and "Traceback" not in errors
    assert run.status == "interrupted" and (
        number == signal.SIGKILL or run.step == json.loads((run.path / "status.json").read_text())["step"] > 100
    )
    cfg = tiny.override(longer)
    assert_same_bits(nb.train(cfg, run.path), nb.train(cfg, tmp_path.parent / "unbroken"))


def test_the_compare_job_leaves_its_notebook_and_an_offline_report(settings, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    out = tmp_path / "a {b} c"
    job = [
        "run",
        "compare",
        *settings,
        "arms=swiglu,leaky,selective",
        "seeds=2",
        "--plugin",
        tmp_path / "mine.py",
        "--out",
        out,
    ]
    result = cli(*job)
    assert result.returncode == 0 and "leaky" in result.stdout, result.stderr
    page = (out / "report.html").read_text()
    titles = [
        "Verdict",
        "Paired differences",
        "Other scores",
        "Loss curves",
        "Realised half-lives",
        "Loss with state zeroed",
        "Selectivity",
        "Explore",
        "Samples",
        "Runs",
    ]
    assert re.findall("<h2>(.*?)</h2>", page) == titles and "tokens per second" in page
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    assert all(
        cell["execution_count"]
        for cell in json.loads((out / "compare.ipynb").read_text())["cells"]
        if cell["cell_type"] == "code"
    )

    before = contents(out)
    assert cli(*job, "data.encoding=ascii").returncode == 1 and contents(out) == before


@pytest.mark.parametrize("name", ["results.csv", "compare.ipynb", "config.json"])
def test_a_job_does_not_write_over_somebody_elses_file(tmp_path, name):
    (tmp_path / name).write_text("mine")
    result = cli("run", "compare", "--out", tmp_path)
    assert name in result.stderr and contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_diverged_job_fails_and_keeps_its_record(settings, tmp_path):
    result = cli("run", "train", *settings, "train.lr=1e30", "--out", tmp_path)
    assert result.returncode == 1 and "diverged" in result.stderr.splitlines()[-1]
    assert (tmp_path / "train.ipynb").exists() and (tmp_path / "report.html").exists()


def test_plain_papermill_with_text_parameters(text_file, tmp_path):
    def papermill(*parameters):
        launch = [sys.executable, "-m", "papermill", ROOT / "papermill_runs/compare.ipynb", tmp_path / "done.ipynb"]
        return subprocess.run([*launch, *map(str, parameters)], capture_output=True, text=True, cwd=tmp_path)

    given = {
        "overrides": " ".join(words(TINY)),
        "data.source": text_file,
        "arms": "[relu2, stateful]",
        "seeds": "[1, 2]",
        "match": "false",
        "out": "out",
    }
    result = papermill(*(part for pair in given.items() for part in ("-p", *pair)))
    assert result.returncode == 0, result.stderr
    configs = [nb.Run(path.parent).config for path in tmp_path.glob("out/*/config.json")]
    assert {(cfg.model.bank, cfg.train.seed, cfg.model.d_hidden) for cfg in configs} == {
        (bank, seed, 64) for bank in ("relu2", "stateful") for seed in (1, 2)
    }
    assert "did you mean 'seeds'" in papermill("-p", "seed", 1).stderr


def test_training_needs_no_jupyter_plotting_or_datasets(settings, tmp_path):
    absent = [
        "IPython",
        "nbdev",
        "fastcore",
        "papermill",
        "datasets",
        "pyarrow",
        "pandas",
        "matplotlib",
        "scipy",
        "statsmodels",
    ]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from neurobench.cli.app import main; main()"
    for arguments in (["train", *settings, "--out", tmp_path], ["bench", "scan", "--small"]):
        result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


def test_every_benchmark_runs(tmp_path):
    (tmp_path / "tinyshakespeare.txt").write_text("To be, or not to be. " * 400)

    names = [name for name in BENCHMARKS | BY_NAME if name not in ("panel", "corpus", "features")]
    result = cli("bench", *names, "--small", "--device", "cpu", "--out", tmp_path / "figures.json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    _machine, *tables = json.loads((tmp_path / "figures.json").read_text()).values()
    assert len(tables) >= len(names) and all(len(rows) > 1 for rows in tables)
    assert all(min(row[key] for key in row if key.startswith("ms")) > 0 for rows in tables for row in rows)
    _, (_, rows) = run_benchmarks(["scan"], "cpu", small=True, against=tmp_path / "figures.json")
    assert [row["times saved"] for row in rows] == [
        row["ms"] / then["ms"] for row, then in zip(rows, tables[0], strict=True)
    ]
