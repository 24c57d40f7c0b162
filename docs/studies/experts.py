"""The studies of docs/experts.md. Usage: python docs/studies/experts.py lifecycle|synapses OUT TEXT_FILE..."""

import random
import sys
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch

import neurobench as nb
from neurobench.data.batches import held_out_batches
from neurobench.experiments.statistics.significance import paired_test
from neurobench.experiments.study import Study
from neurobench.experts.lifecycle import Event, ExpertLifecycle
from neurobench.layers.layer import StepEnd

SEEDS = 5


def mixed(files: list[str], out: Path) -> Path:
    """The files, cut into pieces of 2,000 characters and shuffled, so that the held-out part is a mix too."""
    texts = [Path(file).read_text(encoding="utf-8") for file in sorted(files)]
    pieces = [text[start : start + 2000] for text in texts for start in range(0, len(text), 2000)]
    random.Random(0).shuffle(pieces)
    out.mkdir(parents=True, exist_ok=True)
    (path := out / "mix.txt").write_text("\n".join(pieces), encoding="utf-8")
    return path


def interval(values: pd.Series) -> str:
    test = paired_test(values)
    return f"{test['difference']:.3f} ({test['low']:.3f} to {test['high']:.3f})"


def show(study: Study, measure: Callable[[nb.Run], float], against: str | None = None) -> None:
    """Each arm's mean, and its paired difference from the arm `against`, with 95% intervals."""
    table = pd.Series({key: measure(run) for key, run in study.runs.items()}).unstack(0)
    for arm in study.arms:
        change = interval(table[arm] - table[against or study.baseline])
        print(f"{measure.__name__} | {arm} | {interval(table[arm])} | less {against or study.baseline}: {change}")


def loss(run: nb.Run) -> float:
    return run.scores["loss"]


def recall_loss(run: nb.Run) -> float:
    return run.scores["recall_loss"]


def experts(run: nb.Run) -> float:
    return run.metrics.filter(like="experts/").iloc[-1].mean()


def events(run: nb.Run) -> list:
    return [event for block in run.model().blocks for event in block.bank.lineage.events]


def spike(run: nb.Run, control: nb.Run, eventful: bool = True) -> float:
    """The most that a step's loss, less the control's on that batch, stands above the ten steps before a round."""
    gap = run.metrics.set_index("step").loss - control.metrics.set_index("step").loss
    busy = {event.step for event in events(run)}
    rounds = [step for step in range(100, run.step, 50) if (step in busy) == eventful]
    return max((gap.loc[step + 1 : step + 30].max() - gap.loc[step - 9 : step].mean() for step in rounds), default=0.0)


@torch.no_grad()
def moves(run: nb.Run, layer: int, events: list[Event], logits: bool, **settings: object) -> torch.Tensor:
    """The change in a bank's output, or in the logits, on a held-out batch at each step of `events`."""
    model = nb.build_model(run.config.override({"moe": settings})).eval()
    model.load_state_dict(run.model().state_dict())
    bank, end = model.blocks[layer].bank, StepEnd(0, torch.zeros(()), {}, {}, [])
    ids, outputs = next(held_out_batches(run.corpus(), run.config)).ids, []
    while bank.lineage.left:  # a round that began at the run's last step
        ExpertLifecycle(bank, end).ease()
    (model if logits else bank).register_forward_hook(lambda _module, _inputs, output: outputs.append(output[0]))
    model(ids)
    for event in events:
        bank.lineage.step += 1
        ExpertLifecycle(bank, end).begin([event])
        while bank.lineage.left:
            ExpertLifecycle(bank, end).ease()
            model(ids)
    return torch.stack(outputs).diff(dim=0).flatten(1)


def jolts(run: nb.Run, layer: int, logits: bool) -> dict[str, float]:
    """The largest step of an event: its size if routing is dense, else as a share of a plain clone's."""
    first, second, *_ = live = run.model().blocks[layer].bank.lineage.live
    split, merge = Event("split", first, free := min({*range(8)} - {*live})), Event("merge", first, second)
    twins = [split, Event("merge", free, first, share=0.5)]
    found = {"dense": moves(run, layer, twins, logits, top_k=0, split_noise=0, splitmerge_ramp=1).abs().max()}
    clone = moves(run, layer, [split], logits, sm_function_preserving=False)
    for event in (split, merge):
        steps = moves(run, layer, [event], logits)
        found[f"{event.kind}, norm"] = steps.norm(dim=1).max() / clone.norm()
        found[f"{event.kind}, largest entry"] = steps.abs().max() / clone.abs().max()
    return {name: float(value) for name, value in found.items()}


def lifecycle(cfg: nb.Config, out: Path) -> None:
    for start, tweak in ((2, {"moe.split_health_min": 0.6}), (24, {"moe.energy_cost_rel": 0.05})):
        base = cfg.override({"model.bank": "moe", "moe.num_experts": start, "train.log_every": 1})
        plain = {"moe.sm_function_preserving": False}
        arms = {"fixed": {"moe.splitmerge_every": 0}, "default": {}, "abrupt": plain, "tweaked": tweak}
        study = nb.compare(base, arms, SEEDS, out, match=False, progress=False)
        print(f"\nFrom {start} experts; tweaked is {tweak}")
        for measure in (loss, experts):
            show(study, measure), show(study, measure, "default")
        for arm in study.arms[1:]:
            pairs = [(run, study.runs["fixed", seed]) for (name, seed), run in study.runs.items() if name == arm]
            log = pd.DataFrame([{"run": run.path, **event._asdict()} for run, _ in pairs for event in events(run)])
            counts = log.groupby(["kind", "run"]).size().groupby("kind").agg(list).to_dict()
            spikes = [interval(pd.Series([spike(*pair, eventful) for pair in pairs])) for eventful in (True, False)]
            print(
                f"{arm}: {counts}, first at step {log.step.min()}; rise after rounds with and without events: {spikes}"
            )
        if start == 2:
            grown = [run for (arm, _), run in study.runs.items() if arm == "default"]
            for layers, logits in (([0, 1], False), ([1], True), ([0], True)):
                table = pd.DataFrame([jolts(run, layer, logits) for run in grown for layer in layers])
                print(f"events in layers {layers}, logits={logits}", table.agg(["median", "max"]).T, sep="\n")
        changes = [run.metrics.loss.iloc[100:].diff().std() for (arm, _), run in study.runs.items() if arm == "fixed"]
        print(f"standard deviation of the loss's change from batch to batch: {pd.Series(changes).mean():.3f}")


def repetition(run: nb.Run) -> float:
    """The share of trigrams that a sample of 100 tokens at temperature 0.5 has had before; 8 samples."""
    texts = [run.generate("The", 100, temperature=0.5, seed=seed) for seed in range(8)]
    trigrams = [[*zip(ids, ids[1:], ids[2:], strict=False)] for ids in map(run.tokenizer.encode, texts)]
    return 1 - sum(len(set(each)) for each in trigrams) / sum(map(len, trigrams))


@torch.no_grad()
def release_noise(run: nb.Run) -> float:
    """The root mean square difference between the logits of two training passes over one held-out batch."""
    torch.manual_seed(0)
    model, ids = run.model().train(), next(held_out_batches(run.corpus(), run.config)).ids
    return float((model(ids)[0] - model(ids)[0]).square().mean().sqrt())


def synapses(cfg: nb.Config, out: Path) -> None:
    arms = {"default": {}, "tau_rrp 100": {"synapse.tau_rrp": 100}, "syt_fast_kd 0.1": {"synapse.syt_fast_kd": 0.1}}
    base = cfg.override({"model.attention": "synaptic", "model.bank": "relu2"})
    study = nb.compare(base, arms, SEEDS, out, match=False, progress=False)
    for measure in (loss, repetition, release_noise):
        show(study, measure)
    base = nb.Config.load("quick", {"model.attention": "none", "model.bank": "hebbian", "train.schedule": "cosine"})
    arms = {"default": {}, "camkii_gain 6": {"synapse.camkii_gain": 6}}
    show(nb.compare(base, arms, SEEDS, out, match=False, progress=False), recall_loss)


if __name__ == "__main__":
    name, folder, *files = sys.argv[1:]
    quick = nb.Config.load(
        "quick", {"data.source": mixed(files, Path(folder)), "train.eval_every": 400, "train.schedule": "cosine"}
    )
    {"lifecycle": lifecycle, "synapses": synapses}[name](quick, Path(folder))
