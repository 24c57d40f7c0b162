"""Analysis and panels, on models whose layers differ and on an attention of one's own."""

import math

import layered
import pytest
import torch
from helpers import assert_near

import neurobench as nb
from neurobench import analysis
from neurobench.chat.replies import Speaker
from neurobench.model.sampling import Sampling

TEXT, OTHER = "Ada had a ball at the barn.", "Ada had a ball at the hill."
CASES = [  # attention, bank, the `signal` argument, the signal that it means, and its layers
    ("softmax", "selective,swiglu", None, "state", [0, 2]),
    ("none,synaptic", "swiglu,selective", None, "state", [1, 3]),
    ("synaptic,softmax", "hebbian,selective", None, "state", [0, 1, 2, 3]),
    ("softmax,mine", "relu2,moe", None, "memory", [1, 3]),
    ("softmax,mine", "selective,swiglu", "memory", "memory", [1, 3]),
]


@pytest.mark.parametrize(("attention", "bank", "signal", "name", "layers"), CASES)
def test_every_tool_reads_the_layers_that_have_the_signal(tiny, tmp_path, attention, bank, signal, name, layers):
    base = {"synapse.base_bank": "selective"} if "hebbian" in bank else {}
    run = layered.train(tiny, tmp_path, attention, bank, **base)
    option = {"signal": signal, "max_tokens": 256}
    traced = nb.trace(run, TEXT)
    decay = "decay" if name == "state" else "memory_decay"
    first, last = layers[0], layers[-1]
    width = traced[last, name].shape[1]

    scales = analysis.time_scales(run, **option)
    assert scales.groupby("layer").size().to_dict() == dict.fromkeys(layers, width)
    assert analysis.ablate_bands(run, **option).neurons.sum() == width * len(layers)
    labels = analysis.plot_specialisation(analysis.specialisation(run, **option)).axes[2].get_legend_handles_labels()[1]
    assert labels == [f"layer {layer}" for layer in layers]
    assert analysis.token_effects(run, **option).equals(analysis.token_effects(run, first, **option))
    clusters = analysis.cluster_neurons(run, last - 4, clusters=2, **option)
    assert clusters.half_life.tolist() == scales[scales.layer == last].half_life.tolist()
    assert len(analysis.top_contexts(run, last, width - 1, count=3, **option)) == 3
    assert len(analysis.find_spans(run, last, [width - 1], min_length=1, **option))
    assert analysis.ablate_neurons(run, last, [width - 1], **option).cost.iloc[0] != 0
    spaces = analysis.probe(run, lambda tokens: [token == " " for token in tokens], **option)
    assert spaces.index.tolist() == layers

    assert torch.equal(
        analysis.trace_neuron_states(run, TEXT, signal=signal), nb.trace(run, TEXT, [name], [first])[first, name]
    )
    realised = analysis.extract_neuron_params(run, TEXT, signal=signal)
    assert [layer for layer, values in realised.items() if "decay" in values] == layers
    assert_near(realised[last]["decay"], traced[last, decay].log().mean(0).exp(), 1e-6)
    titles = [axes.get_title().split()[1] for axes in analysis.plot_decay_distribution(run, TEXT, signal).axes]
    assert titles == [*map(str, layers)]
    assert analysis.plot_selectivity_heatmap(run, TEXT, signal=signal).axes[0].get_ylabel().startswith(f"layer {first}")

    recovery = analysis.patching_map(run, TEXT, OTHER, signal=signal)
    shown = [label.get_text() for label in analysis.plot_patching_map(recovery).axes[0].get_yticklabels()]
    assert recovery.index.tolist() == layers and shown == [*map(str, layers)]
    assert len(analysis.patch_neurons(run, TEXT, OTHER, last, at=24, signal=signal)) == width

    gradients = analysis.gradient_by_lag(run, rows=1, signal=signal)
    corpus = run.corpus()
    decays = nb.trace(run, corpus.tokens[corpus.layout.split - 1 :][:16].tolist())[last, decay]
    expected = decays.flip(0).cumprod(0)[:-1].square().mean(1).sqrt()
    assert gradients.layer.unique().tolist() == layers
    assert_near(torch.tensor(gradients[gradients.layer == last].recurrence.tolist()[1:]), expected, 1e-5)

    after = nb.intervene(run, TEXT, nb.Intervention("zero", last, at=5, signal=signal)).after
    assert not after[last, name][5].any() and not torch.equal(after[last, name][6], traced[last, name][6])
    steered = analysis.steer(
        run, "Ada", nb.Intervention("clamp", first, value=9.0, signal=signal), seed=0, max_tokens=20
    )
    assert steered != run.generate("Ada", seed=0, max_tokens=20)

    panel = nb.explore(run, TEXT, neurons=[width - 1], **({"signal": signal} if signal else {}))
    assert (panel.layer, panel.signal, panel.sort) == (first, name, "half-life")
    whole = analysis.time_scales(run, signal=signal).set_index(["layer", "neuron"]).half_life
    assert panel.cards[f"{first}/{width - 1}"]["half_life"] == pytest.approx(whole[first, width - 1])

    speaker = Speaker(run)
    (token,) = speaker.reply(TEXT, Sampling(max_tokens=1), signals=[name])
    magnitudes = {layer: pytest.approx(traced[layer, name][-1].abs().mean().item(), rel=1e-4) for layer in layers}
    assert token.signals[name] == [magnitudes.get(layer) for layer in range(4)]
    if signal is None:
        watching = nb.watch(run)
        watching.close()
        assert watching.progress["measured"] == f"{name} in layers {', '.join(map(str, layers))}"
        assert sum(watching.progress["histograms"]["step 4"]) == width * len(layers)


def test_a_layer_without_the_signal_is_answered_with_those_that_have_it(tiny, tmp_path):
    run = layered.train(tiny, tmp_path, bank="selective,swiglu")
    for call in [
        lambda: nb.trace(run, TEXT, ["state"], [-1]),
        lambda: nb.intervene(run, TEXT, nb.Intervention("zero", 3)),
        lambda: nb.explore(run, TEXT, layer=3, signal="state"),
        lambda: analysis.top_contexts(run, 3, 0),
        lambda: analysis.find_spans(run, 3, [0]),
        lambda: analysis.cluster_neurons(run, -1),
        lambda: analysis.token_effects(run, 3),
        lambda: analysis.ablate_neurons(run, 3),
        lambda: analysis.patch_neurons(run, TEXT, OTHER, 3, at=24),
        lambda: analysis.trace_neuron_states(run, TEXT, 3),
        lambda: analysis.plot_selectivity_heatmap(run, TEXT, 3),
    ]:
        with pytest.raises(nb.NeurobenchError, match=r"in layer 3; it is in layers 0, 2$"):
            call()
    with pytest.raises(KeyError, match="has that signal in layers 0, 2"):
        nb.trace(run, TEXT)[1, "state"]
    with pytest.raises(nb.NeurobenchError, match="'gate' has no decay; those that have one: state"):
        analysis.time_scales(run, signal="gate")


def test_a_memory_as_wide_as_the_state_beside_it_is_not_taken_for_it(tiny, tmp_path):
    run = layered.train(tiny, tmp_path, "mine", **{"model.d_hidden": 128})
    panel = nb.explore(run, TEXT, signal="memory_update", neurons=[1], cursor=3)
    assert panel.trace[0, "memory"].shape == panel.trace[0, "state"].shape
    expected = -math.log(2) / panel.trace[0, "memory_decay"].log().mean(0)
    assert_near(torch.tensor(panel.view["stats"]["half-life"]), expected, 1e-4)
    after = panel.intervene("zero").after
    assert after[0, "memory"][3, 1] == 0 and after[0, "state"][3, 1] != 0


def test_a_negative_decay_has_the_half_life_of_its_size(tiny, tmp_path):
    @nb.register_attention("flipping")
    class Flipping(nb.Attention):
        def forward(self, x, state, span):
            return self.recur(torch.where(x[..., :1] > 0, 0.5, -0.5), x, state, span)

    run = layered.train(tiny, tmp_path, "flipping", "relu2")
    assert analysis.time_scales(run, max_tokens=256).half_life.tolist() == pytest.approx([1] * 64)
    assert analysis.token_effects(run, max_tokens=256).flush.to_numpy() == pytest.approx(1)
    assert analysis.ablate_bands(run, max_tokens=256).neurons.sum() == 64
    assert nb.explore(run, TEXT).view["stats"]["half-life"] == pytest.approx([1] * 16)


def test_a_signal_over_heads_is_read_and_edited_like_one_over_neurons(tiny, tmp_path):
    run = layered.train(tiny, tmp_path, "softmax,mine", "relu2")
    panel = nb.explore(run, TEXT, signal="forget", neurons=[1], cursor=3)
    assert (panel.layer, panel.view["neurons"], panel.sort) == (1, 2, "activity") and "half_life" not in panel.cards[
        "1/1"
    ]
    assert not panel.intervene("zero").after[1, "memory_decay"][3, 64:].any()
    assert analysis.ablate_neurons(run, 1, signal="forget", max_tokens=64).index.sort_values().tolist() == [0, 1]
    assert analysis.patching_map(run, TEXT, OTHER, signal="forget").index.tolist() == [1, 3]
    assert "half_life" not in analysis.cluster_neurons(run, clusters=2, signal="forget", max_tokens=64)
