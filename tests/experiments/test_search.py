import json
import math
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import ROOT, TINY, cli, contents, wait_for, words
from hypothesis import given
from hypothesis import strategies as st
from objectives import SPACE, surroundings, treacherous, valley

import neurobench as nb
from neurobench.experiments.search.figures import plot_convergence
from neurobench.experiments.search.objective import composite
from neurobench.experiments.search.settings import READY, Parameter, stages
from neurobench.experiments.settings import WorkerSettings
from neurobench.experiments.workers import trials
from neurobench.experiments.workers.pool import Pool, local_worker
from neurobench.experiments.workers.worker import Task
from neurobench.runs.files import read_rows

QUICK = nb.Config.load("quick", {"train.seed": 0, "train.device": "cpu"})
STAGED = [SPACE, {"train.beta1": (0, 0.99)}]
SCRIPT = f"""
import sys, neurobench as nb, objectives
cfg = nb.Config.load("quick", {{"train.seed": 0, "train.device": "cpu"}})
print(nb.tune(cfg, {STAGED!r}, sys.argv[1], objective=objectives.valley, evaluations=96, progress=False).best)
"""
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(sys.path), "OBJECTIVE_SECONDS": "0.02"}


def tune(out, space=STAGED, objective=valley, cfg=QUICK, **options):
    return nb.tune(cfg, space, out, objective=objective, progress=False, **{"workers": 0, "evaluations": 96} | options)


def history(folder):
    return [(Path(folder) / name).read_bytes() for name in ("progress.jsonl", "best_params.json", "gate.json")]


def runs_in(folder):
    return read_rows(folder / "trials.jsonl")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return tune(tmp_path_factory.mktemp("unbroken"))


def test_a_search_finds_the_optimum_of_rosenbrocks_function(tmp_path):
    state = np.random.get_state()[1].copy()
    search = tune(tmp_path, SPACE, evaluations=1000, stagnation="continue")
    assert search.best == pytest.approx({"train.lr": 1e-3, "train.weight_decay": 0.75, "train.warmup": 70}, rel=0.01)
    assert type(search.best["train.warmup"]) is int and (np.random.get_state()[1] == state).all()
    assert nb.Config.load(tmp_path / "best_config.json") == QUICK.override(search.best) == search.config


def test_seeds_are_common_in_a_generation_and_fresh_in_the_test(unbroken):
    rows = [row for rows in unbroken.generations.values() for row in rows]
    seeds = [seed for row in rows for seed in row["seeds"]]
    assert len(set(seeds)) == len(rows) > 6 and not set(seeds) & set(unbroken.results.seed)
    first = unbroken.result["stages"][0]["best"]
    assert unbroken.best.items() >= first.items() and sum(stage["runs"] for stage in unbroken.result["stages"]) <= 96
    for row in rows:
        fixed = (first if row["stage"] == "stage2" else {}) | {"train.seed": row["seeds"][0]}
        assert all(one["fitness"] == valley(QUICK.override(fixed | one["values"])) for one in row["candidates"])
    assert [effect["verdict"] for effect in unbroken.gate["effects"]] == ["acts"] * 3 + ["no effect"]


def test_no_candidate_is_drawn_below_the_best_so_far(unbroken):
    drawn = {line.get_label(): line for line in plot_convergence(unbroken, "stage1").axes[0].lines}
    generations, levels = drawn["candidates"].get_xydata().T
    corners = drawn["best so far"].get_path().vertices
    assert len(set(corners[:, 1])) > 1
    assert all(height == levels[generations <= math.ceil(at)].min() for at, height in corners if at % 1 == 0)


def test_two_workers_give_the_same_history(unbroken, tmp_path):
    assert tune(tmp_path, workers=2).timing["workers"] == 2 and history(tmp_path) == history(unbroken.path)


def test_killed_in_a_generation_it_resumes_to_the_same_history(unbroken, tmp_path):
    with subprocess.Popen([sys.executable, "-c", SCRIPT, tmp_path], env=os.environ | ENVIRONMENT) as process:
        wait_for(lambda: len(runs_in(tmp_path)) >= 11 + 2 * 8 + 3, process)
        workers = psutil.Process(process.pid).children()
        process.kill()
    psutil.wait_procs(workers, timeout=3)
    assert workers and not any(worker.is_running() and worker.status() != "zombie" for worker in workers)
    assert not nb.Search(tmp_path).result and "unfinished" in repr(nb.Search(tmp_path))
    for name in ("trials.jsonl", "progress.jsonl"):
        with (tmp_path / name).open("a") as file:
            file.write('{"cut": ')
    tune(tmp_path)
    assert history(tmp_path) == history(unbroken.path) and len(runs_in(tmp_path)) == len(runs_in(unbroken.path))


def test_torchrun_ranks_give_the_same_history(unbroken, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    meeting = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = [sys.executable, "-m", "torch.distributed.run", *meeting, tmp_path / "script.py", tmp_path / "out"]
    result = subprocess.run(launch, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and result.stdout.count(str(unbroken.best)) == 2, result.stderr
    assert nb.Search(tmp_path / "out").timing["workers"] == 2 and history(tmp_path / "out") == history(unbroken.path)


def test_a_larger_budget_goes_on_and_another_search_is_refused(tmp_path):
    tune(tmp_path / "a", SPACE, evaluations=30)
    tune(tmp_path / "a", SPACE), tune(tmp_path / "b", SPACE)
    assert history(tmp_path / "a") == history(tmp_path / "b")
    before = contents(tmp_path)
    tune(tmp_path / "a", SPACE)
    for changed, message in [
        ({"sigma": 0.1}, "sigma"),
        ({"space": "optimizer"}, "the space"),
        ({"objective": treacherous}, "objective"),
    ]:
        with pytest.raises(nb.NeurobenchError, match=f"different search: .*{message}"):
            tune(tmp_path / "a", **{"space": SPACE} | changed)
    with pytest.raises(nb.NeurobenchError, match="holds no search"):
        tune(tmp_path)
    assert contents(tmp_path) == before


def test_a_budget_in_time_counts_over_sittings(tmp_path, monkeypatch):
    monkeypatch.setenv("OBJECTIVE_SECONDS", "0.01")
    options = {"evaluations": None, "minutes": 0.5 / 60, "gate": False, "seeds": 2}
    generations = tune(tmp_path, SPACE, **options).generations["stage1"]
    assert 1 <= len(generations) <= 6 and tune(tmp_path, SPACE, **options).generations["stage1"] == generations


def test_stagnation_stops_resets_or_goes_on(tmp_path):
    def rows(policy):
        options = {"stagnation": policy, "patience": 4, "evaluations": 200, "sigma": 0.1}
        search = tune(
            tmp_path / policy, {"train.beta1": (0, 0.9)}, lambda cfg: 1 + (cfg.train.beta1 - 0.6) ** 2, **options
        )
        assert search.best["train.beta1"] == pytest.approx(0.6, abs=0.03)
        return search.generations["stage1"]

    stopped, reset, continued = map(rows, ["stop", "reset", "continue"])
    assert 4 < len(stopped) < len(reset) == len(continued) == 25 and continued[: len(stopped)] == stopped
    assert next(row["generation"] for row in reset if row["reset"]) == len(stopped)
    assert continued[-1]["sigma"] < reset[-1]["sigma"]


def test_failures_are_recorded_and_rank_last(tmp_path):
    with closing(Pool([QUICK], WorkerSettings(workers=1))) as pool:
        decays, seen = [0.3, 0.55, 0.65, 0.75, 0.85, 0.95, 0.3], []
        tasks = [Task("", treacherous, QUICK.override({"train.weight_decay": decay})) for decay in decays]
        pool.run(tasks, lambda task, outcome: seen.append(outcome["status"]))
    assert seen == ["finished", "diverged", "out of memory", "crashed", "crashed", "out of memory", "finished"]

    start = QUICK.override({"train.weight_decay": 0.49})
    search = tune(
        tmp_path, {"train.weight_decay": (0, 0.79)}, treacherous, start, gate=False, sigma=0.3, evaluations=160
    )
    assert {"diverged", "out of memory"} < set(search.history.status)
    assert search.best["train.weight_decay"] == pytest.approx(0.3, abs=0.01)


def test_workers_last_and_have_one_thread_and_one_gpu(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    with closing(Pool([QUICK], WorkerSettings(workers=1))) as pool:
        seen = set()
        for _ in range(2):
            pool.run([Task("", surroundings, QUICK)], lambda task, got: seen.add((got["pid"], got["threads"])))
    assert [threads for pid, threads in seen if pid != os.getpid()] == ["1"]
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert [local_worker("cuda", index, 1).environment["CUDA_VISIBLE_DEVICES"] for index in range(3)] == ["5", "7", "5"]


def test_clashing_settings_are_not_run(tmp_path):
    space = {"model.half_life_min": (1, 30), "model.half_life_max": (1, 30)}
    found = tune(tmp_path, space, lambda cfg: cfg.model.half_life_max - cfg.model.half_life_min, evaluations=40).history
    assert ((found.status == "invalid") == (found["model.half_life_min"] > found["model.half_life_max"])).all()
    assert "invalid" in set(found.status)


def test_the_gate_stops_a_search_that_cannot_learn(tiny, tmp_path):
    with pytest.raises(nb.NeurobenchError, match="do not learn"):
        tune(tmp_path, "neurons", None, tiny.override({"train.lr": 1e-9}))
    with pytest.raises(nb.NeurobenchError, match="no parameter has any effect"):
        tune(tmp_path, "neurons")
    assert not (tmp_path / "progress.jsonl").exists()


def test_real_fitness_is_held_out_apart_from_the_final_test(tiny, tmp_path, monkeypatch):
    seen, fit = [], trials.fit

    def watched(cfg, path, **options):
        seen.append((cfg.train, options["corpus"]))
        return fit(cfg, path, **options)

    monkeypatch.setattr(trials, "fit", watched)
    cfg = tiny.override({"train.steps": 16, "train.tensorboard": True})
    options = {"fitness": "composite", "extrapolate": 0.5, "population": 4, "evaluations": 5, "gate": False, "seeds": 2}
    search = tune(tmp_path, {"model.d_hidden": (4, 400, "log")}, None, cfg, **options)

    whole = nb.prepare(tiny)
    for train, corpus in seen[:-4]:
        assert (train.steps, train.decay_steps) == (8, 16) and len(corpus.tokens) == whole.layout.split
    assert all(train.steps == 16 and corpus.fingerprint == whole.fingerprint for train, corpus in seen[-4:])
    final = search.results.to_dict("records")
    assert all(run["fitness"] == composite(run) for run in final) and final[0]["bytes"] == final[2]["bytes"]
    assert (final[1]["flops"] < final[0]["flops"]) == (search.best["model.d_hidden"] < 64)
    assert len(list(tmp_path.glob("**/provenance.json"))) == 4

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tags = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()
    assert set(tags["images"]) == {f"stage1/{name}" for name in ("convergence", "parameters", "covariance")}
    assert "stage1/best" in tags["scalars"] and tags["histograms"] == ["stage1/model.d_hidden"]


def test_the_stored_search_opens_and_resumes(tmp_path):
    folder = shutil.copytree(ROOT / "tests/searches/format-1", tmp_path / "search")
    stored, done = nb.Search(folder), {row["key"]: row for row in runs_in(folder)}
    before = stored.generations["stage1"]
    assert len(before) == 1 and len(done) == 7 and len(stored.history) == 4 and stored.best
    space = {"train.lr": (1e-3, 0.1, "log"), "model.half_life_max": (2, 64)}
    search = nb.tune(stored.defaults, space, folder, progress=False, **stored.record["options"])
    first, second = search.generations["stage1"]
    assert [first] == before  # the runs of the unfinished generation are trained again, by today's code
    assert second["reference"] == pytest.approx(list(done.values())[5]["scores"]["loss"], rel=1e-4)
    assert (search.results.status == "finished").all()


def test_the_tune_job_leaves_a_report_and_overrides(text_file, tmp_path):
    settings = words(TINY | {"data.source": text_file, "model.attention": "synaptic", "train.lr": 0.02})
    job = ["space=synapse.tau_rrp,synapse.lambda_loge", "population=4", "evaluations=10", "seeds=2", "workers=0"]
    result = cli("run", "tune", *settings, *job, "--out", tmp_path)
    assert result.returncode == 0 and "orchestration was" in result.stdout, result.stderr
    page = (tmp_path / "report.html").read_text()
    assert page.count("<img") == 3 == len(list(tmp_path.glob("figures/*.pdf"))) and "Sanity gate" in page

    from neurobench.jobs.train import TrainJob

    cfg = TrainJob.of({"overrides": str(tmp_path / "best_params.json"), "model.attention": "synaptic"}).config()
    assert cfg.synapse.tau_rrp == json.loads((tmp_path / "best_params.json").read_text())["synapse.tau_rrp"]


def test_every_ready_range_acts_and_holds_its_default():
    everything = {"model.attention": "synaptic", "model.bank": "moe", "moe.expert": "hebbian"}
    covered = set()
    for cfg in (QUICK, QUICK.override(everything | {"synapse.consolidate_every": 50})):
        for key, bounds in (item for space in stages(cfg, list(READY)).values() for item in space.items()):
            assert bounds.low <= cfg.flat()[key] <= bounds.high, key
            covered.add(key)
    assert covered == {key for space in READY.values() for key in space}


@given(st.floats(1e-6, 1e3), st.floats(1.01, 1e6), st.booleans(), st.floats(0, 1))
def test_a_place_in_a_range_round_trips(low, ratio, log, place):
    bounds = Parameter(low, low * ratio, log)
    assert low <= bounds.value(place) <= low * ratio and math.isclose(
        bounds.place(bounds.value(place)), place, abs_tol=1e-3
    )


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ("phase1", {}, "model.attention=synaptic"),
        ({"train.lrr": (1, 2)}, {}, "did you mean 'train.lr'"),
        ({"train.lr": (2, 1)}, {}, "must rise"),
        ({"train.weight_decay": (0, 1, "log")}, {}, "above 0"),
        ({"train.lr": "wide"}, {}, "a range is"),
        ({"train.warmup": (0.5, 9)}, {}, "valid integer"),
        ({"model.tie_head": (0, 1)}, {}, "not a number"),
        ({"train.seed": (0, 9)}, {}, "cannot be searched"),
        ({"synapse.tau_c": (1, 9)}, {}, "cannot act"),
        ([], {}, "space must be"),
        (SPACE, {"evaluations": 3}, "takes 8"),
        (SPACE, {"evaluation": 3}, "did you mean 'evaluations'"),
        (SPACE, {"objective": None, "extrapolate": 0.001}, "under the 8"),
    ],
)
def test_bad_searches_are_refused_before_anything_runs(tmp_path, space, options, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        tune(tmp_path / "out", space, **options)
    assert not (tmp_path / "out").exists()
