"""Attentions of one's own, patterns over the layers, and fast weights on any bank."""

import pytest
import torch
from helpers import ATTENTION_PLUGIN, PLUGIN, cli
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench import checks
from neurobench.experiments.metrics import metric_code, own_source
from neurobench.model.sampling import Decoder
from neurobench.model.sizing import step_flops
from neurobench.registry.names import attentions, banks
from neurobench.registry.plugins import run_source
from neurobench.trainer.behaviour import sees_the_future

IDS = torch.arange(40).view(2, 20)


@pytest.fixture(autouse=True)
def own_layers():
    run_source(PLUGIN, "leaky.py")
    run_source(ATTENTION_PLUGIN, "linear.py")


def small(**overrides):
    return nb.Config.load("quick", checks.SMALL).override(overrides)


def patterns(names):
    return st.lists(st.sampled_from(sorted(names)), min_size=1, max_size=3)


@given(patterns(banks.built_in), patterns(attentions.built_in), st.integers(3, 7), st.booleans())
def test_a_pattern_repeats_over_the_layers_and_is_counted_right(bank, attention, layers, as_text):
    spelled = [", ".join(names) if as_text else names for names in (bank, attention)]
    cfg = small(model={"bank": spelled[0], "attention": spelled[1], "n_layers": layers})
    model = nb.build_model(cfg)
    assert [block.shape.bank for block in model.blocks] == (bank * layers)[:layers]
    assert [block.shape.attention for block in model.blocks] == (attention * layers)[:layers]
    assert [block.bank.layer for block in model.blocks] == list(range(layers))
    for active in (False, True):
        assert nb.count_parameters(cfg, active) == nb.count_parameters(model, active)
    assert nb.Config.stored(cfg.record()) == cfg


@pytest.mark.parametrize(
    "pattern",
    [
        {"attention": "linear,softmax", "bank": "leaky,swiglu"},
        {"attention": "none,synaptic", "bank": "moe,hebbian"},
        {"attention": "simplicial,linear", "bank": "memoryless,selective", "reversible": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("contract", checks.CONTRACTS[:-1])
def test_patterns_keep_the_contracts(pattern, contract):
    contract(small(model=pattern))


def test_decoding_a_pattern_matches_one_pass():
    model = checks.perturbed_model(small(model={"attention": "simplicial,none", "bank": "swiglu,selective"}))
    decoder = Decoder(model)
    stepped = torch.stack([decoder.feed([token]) for token in IDS[0].tolist()])
    torch.testing.assert_close(stepped, model(IDS[:1])[0][0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.bank": "gated,relu2,swiglu"}, "model.bank names 3 layers, but model.n_layers is 2"),
        ({"model.bank": "gated,"}, "model.bank: input should be a name"),
        ({"model.bank": []}, "model.bank: input should be a name"),
        ({"model.attention": "softmax,linaer"}, "no attention named 'linaer'; did you mean 'linear'"),
        ({"model.attention": "linear,none", "model.rope_theta": 5}, "model.rope_theta: cannot act here"),
        ({"model.bank": "gated,relu2", "model.half_life_max": 5}, "model.half_life_max: cannot act here"),
        ({"model.bank": "hebbian", "synapse.base_bank": "hebbian"}, "synapse.base_bank: .* one other bank"),
        ({"model.bank": "hebbian", "synapse.base_bank": "leeky"}, "no bank named 'leeky'"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        small(**overrides)


def test_layers_share_a_setting_only_if_they_declare_it_alike():
    model = nb.build_model(small(model={"bank": "selective,memoryless", "state_weight_init": 0.25}))
    assert [block.bank.settings.state_weight_init for block in model.blocks] == [0.25, 0.25]
    run_source(PLUGIN.replace('"leaky"', '"other"').replace("0.8", "0.5"), "other.py")
    with pytest.raises(nb.NeurobenchError, match="model.keep: bank 'other' declares a setting that already exists"):
        small(model={"bank": "leaky,other"})


def test_a_class_goes_only_in_its_own_slot():
    with pytest.raises(nb.NeurobenchError, match="must be a subclass of neurobench.Attention"):
        nb.register_attention("mine")(banks["leaky"].load())


def test_a_layer_that_differs_by_its_number_is_counted_right():
    @nb.register_bank("widening")
    class Widening(nb.Bank):
        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.up = self.linear(shape.d_model, 10 * (self.layer + 1))

    cfg = small(model={"bank": "widening", "n_layers": 3})
    assert nb.count_parameters(cfg) == nb.count_parameters(nb.build_model(cfg))


def register_softmax(**attributes):
    @nb.register_attention("own")
    class Own(nb.Attention):
        rotary = True

        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.qkv = self.linear(shape.d_model, 3 * shape.d_model)
            self.output = self.linear(shape.d_model, shape.d_model)

        def forward(self, x, state, span):
            query, key, value = self.qkv(x).unflatten(-1, (3, self.shape.n_heads, -1)).unbind(2)
            mixed, state = self.attend(self.rotate(query, span), self.rotate(key, span), value, state, span)
            return self.output(mixed.flatten(2)), state

    for name, value in attributes.items():
        setattr(Own, name, value)


def test_softmax_attention_can_be_written_with_public_names():
    register_softmax()
    logits = [nb.build_model(small(model={"attention": name}))(IDS)[0] for name in ("own", "softmax")]
    torch.testing.assert_close(*logits)
    register_softmax(rotary=False)
    with pytest.raises(nb.NeurobenchError, match="must set rotary = True"):
        nb.build_model(small(model={"attention": "own"}))(IDS)


def flops_a_token(attention, context):
    cfg = nb.Config.load("quick", {"model.attention": attention, "model.context": context})
    return step_flops(cfg) / context / cfg.train.batch_size


def test_each_mixer_is_charged_its_own_operations():
    register_softmax()
    assert flops_a_token("own", 512) == pytest.approx(flops_a_token("softmax", 512), rel=1e-3)
    assert flops_a_token("none", 64) < flops_a_token("linear", 64) == flops_a_token("linear", 512)
    hybrid = (flops_a_token("linear", 512) + flops_a_token("softmax", 512)) / 2
    assert flops_a_token("linear,softmax", 512) == pytest.approx(hybrid)
    register_softmax(mixing_flops=lambda self, keys: 0)
    assert flops_a_token("own", 512) == flops_a_token("own", 64)


def register_forward(forward):
    @nb.register_attention("own")
    class Own(nb.Attention):
        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.project = self.linear(shape.d_model, shape.d_model)

    Own.forward = forward


def masked_square(self, x, state, span, window=lambda self: self.shape.window):
    lag = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    return (self.project(x) @ x.mT * ((lag >= 0) & (lag < window(self)))).tanh() @ x, {}


def test_a_mixer_in_parallel_form_is_charged_the_square_that_it_computes():
    register_forward(masked_square)
    width, layers = 64, 2
    assert flops_a_token("own", 256) - flops_a_token("none", 256) == 3 * layers * (2 * width**2 + 4 * width * 256)


def chained(self, x, state, span):
    heads = self.project(x)[:, :, None]
    mixed, state = self.attend(heads, heads, heads, state, span)
    fast, state = self.recur(x.new_tensor(0.5), mixed[:, :, 0], state, span)
    slow, state = self.recur(x.new_tensor(0.9), fast.tanh(), state, span, "slow")
    return slow, state


def merged(self, x, state, span):
    fast, first = self.recur(x.new_tensor(0.5), self.project(x), state, span)
    slow, second = self.recur(x.new_tensor(0.9), fast.tanh(), state, span, "slow")
    return slow, first | second


@pytest.mark.parametrize("forward", [chained, merged])
def test_state_survives_several_calls_however_they_are_joined(forward):
    register_forward(forward)
    checks.streams(cfg := small(model={"attention": "own"}))
    model = checks.perturbed_model(cfg)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    state = model(IDS)[2]
    torch.testing.assert_close(compiled(IDS, state=state)[::2], model(IDS, state=state)[::2])


LEAKS = {
    "deep": lambda self, x, span: self.layer >= 2,
    "late": lambda self, x, span: (span.position > 128)[..., None],
    "with resets": lambda self, x, span: span.reset is not None,
    "in training": lambda self, x, span: self.training,
}


@pytest.mark.parametrize("when", LEAKS)
def test_a_leak_is_found_wherever_it_hides(when):
    register_forward(lambda self, x, state, span: (self.project(x + LEAKS[when](self, x, span) * x.roll(-1, 1)), {}))
    with pytest.raises(checks.ContractError, match="'causal'"):
        nb.check_attention("own")
    cfg = nb.Config.load("quick", {"model": {"attention": "own", "n_layers": 3, "context": 256}})
    assert sees_the_future(cfg) == (when != "in training")  # held-out scores are not made in training


def test_an_evaluations_window_acts_on_an_attention_of_ones_own_or_is_refused(tiny, tmp_path):
    register_forward(masked_square)
    cfg, options = tiny.override({"model.attention": "own"}), {"include": "none", "progress": False}
    run = nb.train(cfg, tmp_path / "reads", progress=False)
    assert nb.evaluate(run, window=1, **options)["loss"] != nb.evaluate(run, window=16, **options)["loss"]
    register_forward(lambda self, x, state, span: masked_square(self, x, state, span, lambda _: 16))
    with pytest.raises(nb.NeurobenchError, match="window: cannot act here"):
        nb.evaluate(nb.train(cfg, tmp_path / "ignores", progress=False), window=1, **options)


def test_a_metric_is_known_by_the_tasks_that_it_names_and_the_weights_that_it_uses():
    task = 'import neurobench as nb\n@nb.register_task("hard")\ndef hard(rng, length=6): ...\n'
    run_source(task, "hard.py")
    probe = torch.nn.Linear(1, 1)
    nb.register_metric("mine", better="lower")(lambda run: probe(nb.evaluate(run, source="hard")["loss"]))
    codes = [metric_code("mine"), metric_code("mine")]
    assert task in own_source([], ["mine"])
    run_source(task.replace("6", "40"), "hard.py")
    codes.append(metric_code("mine"))
    torch.nn.init.constant_(probe.weight, 2)
    codes.append(metric_code("mine"))
    assert codes[0] == codes[1] != codes[2] != codes[3]


def test_a_base_bank_keeps_its_settings():
    cfg = small(model={"bank": "hebbian", "half_life_max": 64}, synapse={"base_bank": "selective"})
    assert (-nb.build_model(cfg).blocks[0].bank.log_rate).exp().max().item() == pytest.approx(64)


SLOW = PLUGIN.replace("drive, state, span)", 'drive, state, span, "slow")').replace('"leaky"', '"slow"')


@pytest.mark.parametrize("base", ["leaky", "slow", "moe"])
def test_fast_weights_go_on_any_bank_and_add_only_what_they_recall(base):
    run_source(SLOW, "slow.py")  # its state has the name of a store
    nb.check_bank("hebbian", {"synapse.base_bank": base})
    plain = nb.build_model(small(model={"bank": base})).eval()
    plastic = nb.build_model(small(model={"bank": "hebbian"}, synapse={"base_bank": base})).eval()
    assert not plastic.load_state_dict(plain.state_dict(), strict=False).unexpected_keys
    assert not torch.allclose(plastic(IDS)[0], plain(IDS)[0], atol=1e-3)
    with nb.tap(plastic, edit=lambda signal: nb.Edit(True, 0), names=["fast_read", "slow_read"]):
        torch.testing.assert_close(plastic(IDS)[0], plain(IDS)[0])


def test_a_surprise_clears_only_declared_working_memory():
    run_source(PLUGIN.replace("drive, state, span)", 'drive, state, span, "fast")'), "fast.py")
    cfg = small(model={"bank": "leaky,hebbian"}, synapse={"neuromod_enabled": True})
    cleared = nb.build_model(cfg).neuromodulators.working_memory
    assert cleared & nb.build_model(cfg)(IDS)[2].keys() == {"blocks.1.bank.fast", "blocks.1.bank.eligibility"}


@pytest.mark.parametrize("plugin", [PLUGIN, ATTENTION_PLUGIN], ids=["base bank", "attention"])
def test_an_edit_to_any_layer_is_another_run(tiny, tmp_path, plugin):
    cfg = tiny.override({"model": {"attention": "softmax,linear", "bank": "hebbian"}, "synapse.base_bank": "leaky"})
    nb.train(cfg, tmp_path / "run", progress=False)
    run_source(plugin.replace("    def forward", "    # a comment\n    def forward"), "edited.py")
    nb.Run(tmp_path / "run").model()
    run_source(plugin.replace("return self.", "return 2 * self."), "edited.py")
    with pytest.raises(nb.NeurobenchError, match="was edited"):
        nb.Run(tmp_path / "run").model()
    with pytest.raises(nb.NeurobenchError, match="holds a different run"):
        nb.train(cfg, tmp_path / "run", progress=False)


def test_a_run_keeps_layers_from_two_files_apart(tiny, tmp_path):
    for name, plugin, scale in [("bank", PLUGIN, 2), ("attention", ATTENTION_PLUGIN, 3)]:
        (tmp_path / f"{name}.py").write_text(
            plugin.replace("return self.", "return SCALE * self.") + f"SCALE = {scale}\n"
        )
        nb.load_plugin(tmp_path / f"{name}.py")
    cfg = tiny.override({"model": {"attention": "linear,softmax", "bank": "leaky"}})
    run = nb.train(cfg, tmp_path / "run", progress=False)
    generate = ["generate", run.path, "One day", "--temperature=0", "--max-tokens=8"]
    assert "is not registered; if you trust it, use --plugin" in cli(*generate).stderr
    answer = cli(*generate, "--plugin", run.path / "plugin.py")
    assert run.generate("One day", temperature=0, max_tokens=8).strip() in answer.stdout, answer.stderr


def test_a_hybrid_with_a_bank_of_ones_own_converts_with_the_same_logits(tiny, tmp_path):
    cfg = tiny.override({"model": {"attention": "linear,softmax", "bank": "leaky", "keep": 0.3}})
    parent = nb.train(cfg, tmp_path / "parent", progress=False)
    child = nb.convert(parent, tmp_path / "child")
    assert (child.config.model.attention, child.config.model.keep) == ("linear,synaptic", 0.3)
    torch.testing.assert_close(
        child.model()(IDS[:, :16] % 20)[0], parent.model()(IDS[:, :16] % 20)[0], atol=1e-4, rtol=0
    )
