import math
import random
import shutil

import pytest
import torch
from helpers import PLUGIN, assert_near
from matplotlib.figure import Figure
from safetensors.torch import save_file

import neurobench as nb
from neurobench import analysis
from neurobench.analysis import Intervention
from neurobench.data.batches import held_out_batches
from neurobench.runs.writer import RunWriter

LAYER, NEURON = 1, 11
CLEAN, CORRUPTED = ".X.......?", ".Y.......?"
TEXT = "Ada had a ball at the barn."


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A random model, but for one neuron that notes an X or a Y, and so knows which of x and y follows a `?`."""
    folder, rng = tmp_path_factory.mktemp("planted"), random.Random(0)
    cues = [rng.choice("XY") for _ in range(600)]
    (folder / "cues.txt").write_text("".join(f".{cue}{'.' * rng.randint(3, 8)}?{cue.lower()}" for cue in cues))
    model = {"attention": "none", "d_model": 16, "d_hidden": 24, "tie_head": False, "init_std": 0.02}
    cfg = nb.Config.load(
        "quick", {"model": model, "data": {"source": folder / "cues.txt", "tokenizer": "char"}, "train.steps": 1}
    )
    run = nb.train(cfg, folder / "run", progress=False)
    weights, (big_x, big_y, small_x, small_y, mark) = run.model(0).state_dict(), run.tokenizer.encode("XYxy?")
    weights["embedding.weight"] = torch.eye(16)[: run.tokenizer.vocab_size].clone()
    raw, gate, modulation, delta = weights[f"blocks.{LAYER}.bank.project.weight"].view(4, 24, 16)[:, NEURON]
    raw[big_x], raw[big_y], gate[[big_x, big_y]], delta[[big_x, big_y]] = 1, -1, 2, 3  # write at a cue
    modulation[: run.tokenizer.vocab_size], modulation[mark] = -2, 2  # speak only at the question
    for name, value in {"delta_bias": -7, "log_rate": 0, "state_weight_logit": 9}.items():
        weights[f"blocks.{LAYER}.bank.{name}"][NEURON] = value
    weights[f"blocks.{LAYER}.bank.output.weight"][15, NEURON] = 1
    weights["head.weight"][[small_x, small_y], 15] = torch.tensor([1.5, -1.5])
    with RunWriter(run.path).new_checkpoint(2) as checkpoint:
        save_file(weights, checkpoint / "model.safetensors")
    return nb.Run(run.path)


def test_patching_finds_the_planted_neuron(planted):
    recovery = analysis.patching_map(planted, CLEAN, CORRUPTED).to_numpy()
    assert recovery[LAYER, 1:].min() > 0.9 and abs(recovery[0]).max() < 0.05 and abs(recovery[LAYER, 0]) < 1e-3
    by_neuron = analysis.patch_neurons(planted, CLEAN, CORRUPTED, LAYER, at=5, answer="x")
    assert by_neuron.index[0] == NEURON and by_neuron.iloc[0] > 0.9 and by_neuron.iloc[1:].abs().max() < 0.05
    others = [neuron for neuron in range(24) if neuron != NEURON]
    assert analysis.patching_map(planted, CLEAN, CORRUPTED, neurons=others).abs().to_numpy().max() < 0.05


def test_ablation_finds_the_planted_neuron(planted):
    costs = {
        (layer, neuron): cost
        for layer in (0, 1)
        for neuron, cost in analysis.ablate_neurons(planted, layer).cost.items()
    }
    assert costs.pop((LAYER, NEURON)) > 20 * max(map(abs, costs.values()))
    bands = analysis.ablate_bands(planted, edges=[0, 1, 2, 4, 8, math.inf])
    half_life = analysis.time_scales(planted).set_index(["layer", "neuron"]).half_life[LAYER, NEURON]
    low, high = map(float, bands.band[bands.cost.idxmax()].split(" to "))
    assert low <= half_life < high


def test_top_contexts_and_spans_find_the_planted_neuron(planted):
    peaks = {(layer, neuron): analysis.top_contexts(planted, layer, neuron) for layer in (0, 1) for neuron in range(24)}
    assert max(peaks, key=lambda key: peaks[key].value[0]) == (LAYER, NEURON)
    assert set(peaks[LAYER, NEURON].token) == {"X"}
    assert set(analysis.top_contexts(planted, LAYER, NEURON, lowest=True).token) == {"Y"}
    spans = analysis.find_spans(planted, LAYER, [NEURON], threshold=0.5)
    assert len(spans) > 5 and all(text.startswith("X") and "Y" not in text for text in spans.text)


def test_the_planted_neuron_is_the_most_selective_is_flushed_by_cues_and_steers(planted):
    last = analysis.specialisation(planted, [2]).set_index(["layer", "neuron"])
    assert last.selectivity.idxmax() == (LAYER, NEURON) and last.initial_selectivity[LAYER, NEURON] < 0.05
    assert set(analysis.token_effects(planted, LAYER).token[:2]) == {"X", "Y"}
    assert planted.generate(CLEAN, 1, temperature=0)[-1] == "x"
    assert (
        analysis.steer(planted, CLEAN, Intervention("clamp", LAYER, [NEURON], 4, -1.0), max_tokens=1, temperature=0)[-1]
        == "y"
    )


def test_a_probe_reads_the_planted_fact_and_its_controls_do_not(planted):
    rng = random.Random(0)
    texts = {f"{'.' * rng.randint(1, 9)}{cue}{'.' * rng.randint(20, 50)}?": cue for cue in "XY" * 150}
    table = analysis.probe(planted, texts).loc[LAYER]
    assert table.trained == 1 and table.shuffled < 0.75 and table.chance < 0.65

    def sequence_number(tokens):
        return ["".join(tokens)] * len(tokens)

    assert analysis.probe(planted, sequence_number).trained.max() == 0, "no test sequence was seen in fitting"


@pytest.mark.parametrize("bank", ["selective", "stateful", "memoryless", "gated", "swiglu", "relu2"])
def test_a_trace_has_the_logits_and_loss_of_a_plain_pass(bank):
    model, ids = nb.build_model(nb.Config.load("quick", {"model.bank": bank, "model.dropout": 0.5})), torch.arange(90)
    traced = nb.trace(model, ids)
    assert model.training and not any(block.bank.taps for block in model.blocks)
    logits, loss, _ = model.eval()(ids[None, :-1], ids[None, 1:])
    assert_near(traced.logits[:-1], logits[0], 1e-5)
    assert_near(traced.loss[1:].mean(), loss, 1e-5)


def test_realised_half_lives_match_a_trace(finished):
    corpus = finished.corpus()
    windows = torch.tensor(corpus.tokens[corpus.layout.split - 1 : -1].tolist()).split(16)
    decay = torch.cat([nb.trace(finished, window, ["decay"], [1])[1, "decay"] for window in windows])
    table = analysis.time_scales(finished, max_tokens=None).query("layer == 1")
    assert_near(torch.tensor(table.half_life.tolist()), -math.log(2) / decay.log().mean(0), 1e-5)
    assert_near(torch.tensor(table.selectivity.tolist()), decay.std(0, correction=0), 1e-4)


def test_the_gradient_through_the_recurrence_is_the_product_of_decays(finished):
    corpus = finished.corpus()
    decay = nb.trace(finished, corpus.tokens[corpus.layout.split - 1 :][:16].tolist())[1, "decay"]
    table = analysis.gradient_by_lag(finished, rows=1).query("layer == 1")
    assert_near(
        torch.tensor(table.recurrence[1:].tolist()), decay.flip(0).cumprod(0)[:-1].square().mean(1).sqrt(), 1e-5
    )


def test_interventions_compose_in_order_of_time(finished):
    changes = [Intervention("freeze", 0, [60], at=6, until=9), Intervention("clamp", 0, [60], at=2, value=5.0, until=3)]
    effect = nb.intervene(finished, TEXT, *changes)
    state, decay, update = (effect.after[0, name][:, 60] for name in ("state", "decay", "update"))
    assert state[2] == 5 and state[6] > 2 and state[6] == state[7] == state[8]
    assert_near(state[9], decay[9] * state[8] + update[9], 1e-6)
    assert torch.equal(effect.after.logits[:2], effect.before.logits[:2]) and effect.loss_change != 0
    assert effect.frame().change.sum() == pytest.approx(effect.loss_change, abs=1e-5)


def test_mean_uses_held_out_text_and_patching_a_text_into_itself_does_nothing(finished):
    batches = held_out_batches(finished.corpus(), finished.config, 1024)
    windows = [ids[places >= 0] for batch in batches for ids, places in zip(batch.ids, batch.places, strict=True)]
    mean = torch.cat([nb.trace(finished, window)[0, "state"] for window in windows if len(window)]).mean(0)
    assert_near(nb.intervene(finished, TEXT, Intervention("mean", 0, at=4)).after[0, "state"][4], mean, 1e-5)
    assert abs(nb.intervene(finished, TEXT, Intervention("patch", 0, at=4, value=TEXT)).loss_change) < 1e-5


@pytest.mark.parametrize(
    "change", [Intervention("freeze", 0, at=30), Intervention("clamp", 1, range(30), 3, 2.0, 33)], ids=str
)
def test_steering_token_by_token_is_the_intervention_on_the_whole_text(finished, change):
    text = analysis.steer(finished, TEXT, change, max_tokens=15, temperature=0)
    after = nb.intervene(finished, text, change).after
    assert after.logits[len(TEXT) - 1 : -1].argmax(1).tolist() == after.ids[len(TEXT) :].tolist()


def test_every_tool_works_on_a_bank_of_ones_own(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    nb.load_plugin(tmp_path / "mine.py")
    run = nb.train(tiny.override({"model.bank": "leaky"}), tmp_path / "run", progress=False)
    assert analysis.time_scales(run).half_life.tolist() == pytest.approx([math.log(0.5, 0.8)] * 128, rel=1e-5)
    figures = [
        analysis.plot_specialisation(analysis.specialisation(run)),
        analysis.plot_decay_distribution(run),
        analysis.plot_selectivity_heatmap(run, TEXT),
        analysis.plot_state_trajectories(analysis.trace_neuron_states(run, TEXT)),
        analysis.plot_patching_map(analysis.patching_map(run, TEXT, TEXT.replace("barn", "hill"))),
        analysis.plot_band_ablation(analysis.ablate_bands(run)),
        analysis.plot_probe(analysis.probe(run, lambda tokens: [token == " " for token in tokens])),
        analysis.plot_gradient_by_lag(analysis.gradient_by_lag(run)),
        analysis.plot_gradient_norms(run),
    ]
    assert all(isinstance(figure, Figure) for figure in figures)
    assert analysis.cluster_neurons(run, clusters=3).cluster.nunique() == 3
    panel = nb.explore(run, TEXT, neurons=[3])
    assert panel.intervene("zero").loss_change != 0 and panel.cards["0/3"]["contexts"]


def test_a_bank_without_state_is_explored_through_its_other_signals(tiny, tmp_path):
    run = nb.train(tiny.override({"model.bank": "swiglu"}), tmp_path, progress=False)
    panel = nb.explore(run, TEXT, neurons=[3], cursor=2)
    assert (panel.signal, panel.sort) == ("hidden", "activity") and "half_life" not in panel.cards["0/3"]
    assert panel.intervene("zero").after[0, "hidden"][2, 3] == 0
    assert analysis.specialisation(run).empty and not nb.watch(run).progress.get("histograms")
    with pytest.raises(nb.NeurobenchError, match="bank 'swiglu' has no signal 'state'"):
        analysis.top_contexts(run, 0, 0)


def test_a_moved_run_is_explored_without_its_corpus(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    config = shutil.copytree(finished.path, tmp_path / "run") / "config.json"
    config.write_text(config.read_text().replace("my corpus.txt", "gone.txt"))
    panel = nb.explore(tmp_path / "run", neurons=[1])
    assert not panel.message and "no such file" in panel.cards["0/1"]["note"]


def test_watching_from_another_thread_changes_no_bit_of_the_run(tiny, tmp_path):
    from helpers import assert_same_bits

    cfg = tiny.override({"model.dropout": 0.2, "train.steps": 60})
    panel = nb.watch(tmp_path / "watched", interval=0.001)
    watched = nb.train(cfg, tmp_path / "watched", progress=False)
    panel.close()
    assert panel.progress["step"] > 0
    assert_same_bits(watched, nb.train(cfg, tmp_path / "alone", progress=False))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: nb.trace(run, "a" * 20_000), "20,000 tokens"),
        (lambda run: nb.trace(run, TEXT, layers=[2]), "no layer 2"),
        (lambda run: nb.trace(run, TEXT, step=5), "no checkpoint at step 5"),
        (lambda run: nb.trace(run.model(), TEXT), "no tokenizer"),
        (lambda run: nb.intervene(run, TEXT, Intervention("zeor", 0)), "did you mean 'zero'"),
        (lambda run: nb.intervene(run, TEXT, Intervention("zero", 0, [64])), "no neuron 64"),
        (lambda run: nb.intervene(run, TEXT, Intervention("zero", 0, at=27)), "no token 27"),
        (lambda run: nb.intervene(run, TEXT, Intervention("clamp", 0)), "finite number"),
        (lambda run: nb.intervene(run, TEXT, Intervention("patch", 0, at=9, value="Ada")), "has 3 tokens"),
        (lambda run: analysis.patching_map(run, TEXT, "Ada"), "one length"),
        (lambda run: analysis.patching_map(run, TEXT, TEXT), "nothing to recover"),
        (lambda run: analysis.probe(run, "hero"), "no label 'hero'"),
        (lambda run: analysis.probe(run, lambda tokens: [1]), "gave 1 labels"),
    ],
)
def test_mistakes_are_named_and_leave_no_tap(finished, call, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        call(finished)
    assert not any(block.bank.taps for block in finished.shared().blocks)
