"""What the findings' pages share: the runs, the stored tables, and the wording of an estimate."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from IPython.display import Markdown
from matplotlib.axes import Axes

import neurobench as nb
from neurobench.analysis.canvas import COLOURS
from neurobench.experiments.statistics.significance import mean_interval, paired_differences
from neurobench.experiments.statistics.tables import markdown

ROOT = Path(__file__).resolve().parents[2]
RESULTS, RUNS = ROOT / "nbs/lab/results", ROOT / "runs/lab"
CORPORA = os.environ.get("LAB_CORPORA")  # set: train and measure again; unset: read the stored tables

FILES = {"Shakespeare": "tinyshakespeare.txt", "WikiText": "wikitext2-valid.txt"}
ATTENTION = {"full attention": {}, "window 4": {"model.window": 4}, "no attention": {"model.attention": "none"}}
BANKS = ["swiglu", "memoryless", "stateful", "selective"]
SEEDS = 5
COSINE = {"train.schedule": "cosine"}
KEPT = ["setting", "arm", "control", "model", "size", "seed", "status", "layers", "context", "parameters", "d_hidden"]
KEPT += ["tokens", "flops", "lr", "loss", "recall_loss", "recall_accuracy", "recall_chance"]

logging.getLogger("neurobench").setLevel(logging.ERROR)  # each page itself reports failed runs and doubtful rates


def source(corpus: str) -> Path:
    return ROOT / Path(CORPORA).expanduser() / FILES[corpus]


def config(corpus: str, attention: str = "full attention", steps: int = 400) -> nb.Config:
    """`quick` on real text and `memory` on `stories`."""
    common = {"train": dict.fromkeys(["steps", "eval_every", "save_every"], steps), "model.attention": "softmax"}
    common |= COSINE
    preset, own = (
        ("memory", {}) if corpus == "stories" else ("quick", {"data.source": source(corpus), "train.lr": 0.016})
    )
    return nb.Config.load(preset, common | own | ATTENTION[attention])


def compare(cfg: nb.Config, arms: Any, **options: Any) -> nb.Study:
    """Five seeds of each arm, at its best rate. All pages use one folder, and so share their runs."""
    rates = [0.0025, 0.005, 0.01, 0.02] if cfg.data.source == "stories" else 3
    return nb.compare(cfg, arms, SEEDS, RUNS / "studies", **{"lrs": rates, "progress": False} | options)


def bank_studies() -> dict[str, nb.Study]:
    """A study of `BANKS` for each corpus and each kind of attention. The first has `gated` too."""
    settings = [(corpus, attention) for corpus in ("Shakespeare", "stories") for attention in ATTENTION]
    return {
        ", ".join(setting): compare(config(*setting), ["gated", *BANKS] if setting == settings[0] else BANKS)
        for setting in settings
    }


def job(name: str, *arguments: str, out: str) -> Path:
    """Run a papermill job for a small model on Shakespeare, and return its folder."""
    given = ["--preset", ROOT / "docs/studies/small.toml", f"data.source={source('Shakespeare')}", "train.steps=300"]
    given += [*arguments, "--out", RUNS / out]
    done = subprocess.run([sys.executable, "-m", "neurobench", "run", name, *given], capture_output=True, text=True)
    if done.returncode:
        raise nb.NeurobenchError(done.stderr)
    return RUNS / out


def _runs(study: nb.Study) -> pd.DataFrame:
    results, configs = study.results, {arm: run.config for (arm, _), run in study.runs.items()}
    shapes = [(cfg.model.n_layers, cfg.model.context, cfg.train.batch_size) for cfg in results.arm.map(configs)]
    layers, context, rows = np.transpose(shapes)
    return results.assign(layers=layers, context=context, tokens=results.steps * context * rows)


def study_tables(studies: Mapping[str, nb.Study]) -> dict[str, pd.DataFrame]:
    """`runs`, with a row for each run, and `rates`, with one for each learning rate tried."""
    runs = pd.concat(_runs(study).assign(setting=name) for name, study in studies.items())
    rates = pd.concat(study.sweep.assign(setting=name) for name, study in studies.items())
    return {"runs": runs.filter(KEPT), "rates": rates}


def each_run(studies: Mapping[str, nb.Study], arms: Iterable[str], read: Callable[..., pd.DataFrame]) -> pd.DataFrame:
    """The tables that `read` makes of every run of `arms`, stacked."""
    return pd.concat(
        read(nb.Run(run.path)).assign(setting=name, arm=arm, seed=seed)
        for name, study in studies.items()
        for (arm, seed), run in study.runs.items()
        if arm in arms
    )


def stored(page: str, measure: Callable[[], Mapping[str, pd.DataFrame]]) -> SimpleNamespace:
    """The tables in results/ of one page. With LAB_CORPORA set, `measure` first makes them anew."""
    for name, table in (measure() if CORPORA else {}).items():
        table.to_csv(RESULTS / f"{page}_{name}.csv", index=False, float_format="%.7g")
    paths = RESULTS.glob(f"{page}_*.csv")
    return SimpleNamespace(**{path.stem.removeprefix(f"{page}_"): pd.read_csv(path) for path in paths})


def contrast(runs: pd.DataFrame, arm: str, control: str, metric: str = "loss") -> pd.DataFrame:
    """`arm` less `control`, paired by seed, in each setting that has `arm`; Holm-corrected over those settings."""
    settings = runs[runs.arm == arm].setting.unique()
    controls = {setting + arm: setting + control for setting in settings}
    return paired_differences(runs.assign(arm=runs.setting + runs.arm), controls, metric).set_axis(settings)


def forest(axes: Axes, table: pd.DataFrame, label: str) -> None:
    """A row of `table` on each line: blue where it is better, orange where it is worse, else grey."""
    for place, row in enumerate(table.itertuples()):
        colour = {"better": COLOURS[0], "worse": COLOURS[3]}.get(row.verdict, "0.5")
        axes.plot([row.low, row.difference, row.high], [place] * 3, "-o", markevery=[1], markersize=4, color=colour)
    axes.axvline(0, color="0.2", linewidth=0.8)
    if table.difference.min() < -0.3:  # so that the small differences can still be seen
        axes.set_xscale("symlog", linthresh=0.05, linscale=0.7)
        axes.set_xticks(ticks := [-0.8, -0.2, -0.05, 0, 0.05], map("{:g}".format, ticks))
        axes.minorticks_off()
        axes.set_xlim(left=1.3 * table.low.min())
    axes.set(yticks=range(len(table)), yticklabels=table.index, ylim=(len(table) - 0.5, -0.5), xlabel=label)


def estimate(values: Iterable[float], style: str = ".2f") -> str:
    """The mean over seeds, with its 95% interval."""
    mean, low, high = mean_interval(list(values))
    return f"{mean:{style}} [{low:{style}}, {high:{style}}]"


def spanned(values: pd.Series, style: str) -> str:
    """The mean over seeds with their range, for a share that is too near its bound for a t interval."""
    return f"{values.mean():{style}} (seeds: {values.min():{style}} to {values.max():{style}})"


def gap(row: Any) -> str:
    """A row of paired differences, in the same form."""
    return f"{row.difference:+.3f} [{row.low:+.3f}, {row.high:+.3f}]"


def judged(row: Any) -> str:
    """The words between an arm's name and its control's."""
    return {"better": "better than", "worse": "worse than"}.get(row.verdict, "not distinguishable from")


def tally(table: pd.DataFrame) -> str:
    better, worse = ((table.verdict == verdict).sum() for verdict in ("better", "worse"))
    return f"better in {better} of {len(table)} settings and worse in {worse or 'none'}"


def wins(table: pd.DataFrame) -> str:
    return listed(table.index[table.verdict == "better"])


def listed(names: Iterable[str]) -> str:
    return "; ".join(names) or "none"


def moved(changes: Iterable[float]) -> str:
    """What a quantity does, given its change with each seed."""
    _, low, high = mean_interval(list(changes))
    return "rises" if low > 0 else "falls" if high < 0 else "does not clearly change"


def _between(values: pd.Series) -> str:
    return " to ".join(f"{end:,}" for end in dict.fromkeys([values.min(), values.max()]))


def scale(tables: SimpleNamespace, *settings: str) -> str:
    """What the runs of a page, or of some `settings`, were, how many failed, and which may be under-tuned."""
    runs, rates = (part[part.setting.isin(settings or part.setting)] for part in (tables.runs, tables.rates))
    edge = rates[rates.at_edge]
    names = f" ({listed(edge.setting + ': `' + edge.arm + '`')})" if 0 < len(edge) <= 6 else ""
    tuning = f" Of {rates.chosen.sum()} tuned arms, {len(edge)} did best at an end of the sweep{names}."
    tuning += " A rate is chosen with one seed, and the intervals do not cover a wrong choice."
    return (
        f"*Scale.* {_between(runs.layers)} layers, {_between(runs.parameters)} parameters, a context of "
        f"{_between(runs.context)}, {_between(runs.tokens)} training tokens, {runs.seed.nunique()} seeds. "
        f"Of {len(runs)} runs, {(runs.status != 'finished').sum() or 'none'} diverged or failed."
        + (tuning if len(rates) else "")
    )


def shown(table: pd.DataFrame) -> Markdown:
    return Markdown(markdown(table.reset_index().fillna("").astype(str)))


def levels(runs: pd.DataFrame) -> Markdown:
    """Each arm's mean loss and learning rate, with a row for each setting."""
    cells = runs.groupby(["setting", "arm"]).apply(lambda rows: f"{rows.loss.mean():.3f} at {rows.lr.iloc[0]:g}")
    return shown(cells.unstack().reindex(index=runs.setting.unique(), columns=runs.arm.unique()))
