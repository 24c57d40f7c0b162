import json
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from typer.testing import CliRunner

import neurobench as nb
from neurobench.cli.app import app
from neurobench.experiments.results_file import analyse, read_results
from neurobench.experiments.statistics import significance as statistics
from neurobench.experiments.statistics.power_laws import PowerLaw, scaling_table
from neurobench.experiments.statistics.significance import describe, paired_differences, seeds_needed
from neurobench.experiments.statistics.tables import csv_text

# Hours of sleep gained under two drugs: Cushny and Peebles (1905), as given by Student (1908).
SLEEP = {
    "dextro": [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0],
    "laevo": [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4],
}
CLEAN = "arm,seed,loss,speed\nplain,1,2.5,1200.5\nplain,2,2.25,1100\nmine,1,-0.5,900\nmine,2,,950\n"


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # statsmodels collects garbage in every Holm correction


def long(scores, metric="loss"):
    return pd.DataFrame(scores).rename_axis("seed").reset_index().melt("seed", var_name="arm", value_name=metric)


def read(folder, text, encoding="utf-8"):
    (folder / "results.csv").write_bytes(text.encode(encoding))
    return read_results(folder / "results.csv", encoding)


def test_the_command_reproduces_students_example(tmp_path):
    long(SLEEP, "extra").sample(frac=1, random_state=0).to_csv(path := tmp_path / "sleep.csv", index=False)
    command = ["stats", str(path), "--baseline", "dextro"]
    (row,) = json.loads(CliRunner().invoke(app, [*command, "--json"]).output)
    published = {"difference": 1.58, "t": 4.0621, "p": 0.002833, "low": 0.70011, "high": 2.45989, "effect_size": 1.2846}
    assert {key: row[key] for key in published} == pytest.approx(published, rel=1e-4)
    assert row["wilcoxon_p"] == pytest.approx(2 / 2**9) and row["verdict"] == "higher"
    assert row["low"] < row["bootstrap_low"] < 1.58 < row["bootstrap_high"] < row["high"]
    assert "laevo is better than dextro" in CliRunner().invoke(app, [*command, "--higher", "extra"]).output
    printed = CliRunner().invoke(app, [*command, "--latex"]).output
    assert r"{0.7500 $\pm$ 1.2798}" in printed and r"{mean extra $\pm$ 95\% CI}" in printed


def test_with_no_true_effect_at_most_about_one_study_in_twenty_finds_any(monkeypatch):
    monkeypatch.setattr(statistics, "seeds_needed", lambda *_: math.nan)  # slow, and no part of a verdict
    rng, studies = np.random.default_rng(0), 500
    noise = rng.normal(size=(12, studies)) + np.tile(rng.normal(size=(3, studies)), (4, 1))
    table = pd.DataFrame(noise, columns=(names := [f"loss {n}" for n in range(studies)]))
    table = pd.concat([table, pd.DataFrame({"arm": np.repeat(list("abcd"), 3), "seed": np.tile(range(3), 4)})], axis=1)
    found = paired_differences(table, "a", names)
    assert 0.02 < (found.verdict != "inconclusive").groupby(found.metric).any().mean() < 0.065
    assert (found.p < 0.05).groupby(found.metric).any().mean() > 0.1


def test_holm_decides_and_wilcoxon_does_not():
    steps = np.array([0.9, 1.0, 1.1, 1.2, 1.3, 1.4, 1.5, 40])
    table = paired_differences(long({"a": 0 * steps, "outlier": -steps, "clear": -steps.clip(max=2)}), "a")
    assert table.wilcoxon_p[0] < 0.01 and table.verdict.tolist() == ["inconclusive", "better"]
    assert table.p_holm.tolist() == pytest.approx([table.p[0], 2 * table.p[1]])
    both = long({"a": [1, 2, 3], "b": [2, 3.1, 4.3]}).assign(accuracy=lambda table: table.loss)
    assert analyse(both).verdict.tolist() == ["worse", "better"]
    assert analyse(both, jointly=True).p_holm.tolist() == pytest.approx(2 * analyse(both).p_holm)


def test_the_seeds_needed_give_four_findings_in_five():
    count, rng = seeds_needed(0.9), np.random.default_rng(0)
    power = [(stats.ttest_1samp(rng.normal(0.9, 1, (n, 20_000)), 0).pvalue < 0.05).mean() for n in (count - 1, count)]
    assert power[0] < 0.8 < power[1]


@given(st.floats(0.3, 1e9), st.integers(1, 1000))
def test_the_seeds_needed_have_the_power_at_any_effect_and_level(effect, tests):
    count, rng = seeds_needed(effect, 0.05 / tests), np.random.default_rng(0)

    def power(n):
        t = (effect * n**0.5 + rng.normal(size=40_000)) / np.sqrt(rng.chisquare(n - 1, 40_000) / (n - 1))
        return (abs(t) > stats.t.isf(0.025 / tests, n - 1)).mean()

    assert power(count) > 0.79 and (count == 2 or power(count - 1) < 0.81)


def test_the_bootstrap_takes_flat_memory():
    import tracemalloc

    tracemalloc.start()
    statistics.paired_test(np.random.default_rng(0).normal(size=4000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30e6


@pytest.mark.parametrize("name", ["loss_reduction", "time_to_failure", "recall_errors", "fitness", "loss/improvement"])
def test_a_direction_is_never_guessed(name):
    scores = long({"a": [1, 2, 3], "b": [2, 3.1, 4.2]}, name)
    assert paired_differences(scores, "a", name).verdict.tolist() == ["higher"]
    assert paired_differences(scores, "a", name, {name: "lower"}).verdict.tolist() == ["worse"]


def test_what_cannot_be_judged_is_said():
    scores = {"a": [1.2, 2.2, 3.2], "shift": [1.3, 2.3, 3.3], "lost": [0, math.inf, 1], "short": [0, 1.1, 9]}
    table = paired_differences(long(scores).iloc[:-1], "a")
    shift, lost, short = map(describe, table.itertuples())
    assert "no spread" in shift and "1 of their runs diverged" in lost and "2 seeds, 1 unpaired" in short


def test_scaling_intervals_cover_the_true_exponent():
    rng, law, sizes = np.random.default_rng(0), PowerLaw(0, 9, 0.1), np.array([1e4, 1e5, 1e6])
    runs = pd.MultiIndex.from_product([range(300), range(3), sizes], names=["model", "seed", "parameters"]).to_frame(
        False
    )
    table = scaling_table(runs.assign(loss=law(runs.parameters) * rng.lognormal(0, 0.01, len(runs))))
    assert 0.91 < ((table.exponent_low < 0.1) & (table.exponent_high > 0.1)).mean() < 0.99


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "utf-8"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (
            "My résultats;;;\n\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1100", "1.100") + ";;;\n",
            "cp1252",
        ),
        (CLEAN.replace("arm,seed,loss", " Arm, SEED, Loss").replace("plain,2", "Plain ,2.0"), "utf-8"),
        (CLEAN.replace("1200.5", '"1,200.5"').replace("-0.5", "−5E-1").replace(",,", ",#N/A,"), "utf-8"),
        (CLEAN.replace("mine,1", "arm,seed,loss,speed\nmine,1").replace("2.25", "225%"), "utf-8"),
    ],
)
def test_tables_as_people_save_them(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding).equals(read(tmp_path, CLEAN))


def stats_of(folder, text, *options):
    (folder / "results.csv").write_text(text)
    return CliRunner().invoke(app, ["stats", str(folder / "results.csv"), *options], catch_exceptions=False)


@given(
    st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=4),
    st.sampled_from(["{} nats", "{}ms", "{} tokens/s", "{} €", "{} °C", "{}×", "{} eV"]),
)
def test_a_unit_that_a_column_shares_is_read(tmp_path, values, form):
    table = read(tmp_path, csv_text(long({"a": [form.format(value) for value in values]}, "score")))
    assert table.score.tolist() == values and table.attrs["units"] == {"score": form.format("").strip()}


def test_every_column_is_tested_or_named(tmp_path):
    rows = [
        f"{n},{arm},{n},{n + size} nats,{n}:30,{size},,${n}.50" for arm, size in [("a", 2), ("b", 3)] for n in (1, 2)
    ]
    text = "\n".join([",arm,seed,loss,took,size,blank,cost", *rows])
    result = stats_of(tmp_path, text)
    assert "loss (nats): lower is better" in result.stdout and "mean cost ± 95% CI" in result.stdout
    assert "took (not numbers), size (the same for every seed), blank (no values)." in result.stderr
    assert "unnamed: 0 (no heading)" in result.stderr
    assert "size: lower is better" in stats_of(tmp_path, text, "--lower", "size").stdout
    with pytest.raises(nb.NeurobenchError, match="line 2: took is '1:30'"):
        stats_of(tmp_path, text, "--metric", "took")
    with pytest.raises(nb.NeurobenchError, match="both lower and higher"):
        stats_of(tmp_path, text, "--lower", "cost", "--higher", "cost")
    assert "mean cost" in stats_of(tmp_path, text.replace("3 nats", "3 bits"), "--metric", "cost").stdout


def test_the_arm_and_seed_columns_can_be_named(tmp_path):
    expected = stats_of(tmp_path, CLEAN, "--json").stdout
    header, *rows = CLEAN.replace("arm,seed", "Method,fold").splitlines()
    text = "\n".join(["A title", f"{header},seed", *(f"{row},7" for row in rows)])
    assert stats_of(tmp_path, text, "--json", "--arm-column=method", "--seed-column=Fold").stdout == expected


def test_the_command_guesses_no_direction_and_keeps_a_verdict_withheld(tmp_path):
    table = long({"base": [1, 1.1, 1.2], "poor": [5, 5.2, 5.3]}, "accuracy_drop")

    def verdict(table, *options):
        return json.loads(stats_of(tmp_path, csv_text(table), "--json", *options).stdout)[0]["verdict"]

    assert verdict(table) == "higher" and verdict(table.assign(withheld=""), "--lower=accuracy_drop") == "worse"
    assert verdict(table.assign(withheld=[""] * 5 + ["overfitted"])) == "withheld"


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=6))
def test_a_saved_table_reads_back(tmp_path, values):
    table = read(tmp_path, csv_text(long({"=a, b": values})))
    assert table.loss.tolist() == values and set(table.arm) == {"=a, b"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column is named 'arm'"),
        ("arm,run,loss\na,1,2", "no column is named 'seed'"),
        ("arm,seed,loss\n", "no rows"),
        ("arm,seed,note\na,1,fine", "holds plain numbers"),
        ("arm,seed,loss,Loss\na,1,2,3", "two columns"),
        (CLEAN + "mine,2,1,1", "line 6: arm 'mine' has seed 2 twice"),
        (CLEAN + "Total,,1,1", "line 6: has no seed"),
        (CLEAN + "Total,6,1,1", "line 6: is a summary"),
        (CLEAN + "plain,Mean,1,1\nmine,Mean,1,1", "line 6: is a summary"),
        (CLEAN + "mine,3,2,5,900", "line 6: 5 cells"),
        (CLEAN.replace("2.25", "2.2.5"), "line 3: loss is '2.2.5'"),
        ("arm;seed;loss\na;1;1,234\nb;1;2,345", "decimal or a thousands mark"),
        ("arm,seed,loss\na,1,2", "from 2 to 1,000 arms"),
        ("method,seed,loss\na,1,2", "name the arm column with --arm-column .found method, seed, loss"),
        ("arm,seed,wait,n\na,1,12 ms,1\na,2,1.1 s,2", "line 3: wait is '1.1 s'; give the whole column one unit"),
        ("arm,seed,loss,n\na,1,tensor(2.5),1\nb,1,tensor(2.4),2", "line 2: loss is 'tensor"),
        ("arm,seed,loss,control\na,1,1,\nb,1,2,a\nc,1,3,a\nc,2,4,b", "arm 'c' has two controls"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, text, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        analyse(read(tmp_path, text))
