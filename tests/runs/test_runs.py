import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import PLUGIN, assert_same_bits, contents
from typer.testing import CliRunner

import neurobench as nb
from neurobench.cli.app import app
from neurobench.registry.names import banks
from neurobench.runs.files import locked
from neurobench.trainer.loop import create_run, run_folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.path, tmp_path / "copy")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.lr": 0.1, "model.d_model": 32}, r"model.d_model \(16 there, 32 here\), train.lr"),
        ({"train.steps": 5}, "train.steps"),
        ({"data.val_fraction": 0.2}, "the data .*data.val_fraction"),
        ({"model.d_model": 2**18}, "too large"),
        ({"model.context": 10**5}, "too short"),
        ({"train.device": "cuda:64"}, "no device"),
    ],
)
def test_a_refusal_leaves_the_run_as_it_was(tiny, copy, overrides, message):
    before = contents(copy)
    with pytest.raises(nb.NeurobenchError, match=message):
        nb.train(tiny.override(overrides), copy)
    assert contents(copy) == before


def test_a_finished_run_is_skipped_and_its_corpus_may_move_but_not_change(tiny, copy, tmp_path):
    moved, before = Path(shutil.copy(tiny.data.source, tmp_path / "moved.txt")), contents(copy / "checkpoints")
    run = nb.train(tiny.override({"data.source": moved}), copy)
    assert len(run.provenance["starts"]) == 1 and contents(copy / "checkpoints") == before
    moved.write_text(moved.read_text()[::-1])
    with pytest.raises(nb.NeurobenchError, match="holds a different run: the data"):
        nb.train(tiny.override({"data.source": moved}), copy)


def test_a_run_resumes_from_its_own_config_file(copy):
    assert nb.train(nb.Config.load(copy / "config.json", {"train.steps": 14}), copy).step == 14


@pytest.mark.parametrize("name", ["notes.txt", "config.json"])
def test_somebody_elses_folder_is_refused(tiny, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(nb.NeurobenchError, match="holds no run|not a run folder"):
        nb.train(tiny, tmp_path)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def test_one_writer_at_a_time(tiny, tmp_path):
    with locked(tmp_path), pytest.raises(nb.NeurobenchError, match="another job is writing"):
        nb.train(tiny, tmp_path)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda _: b""]
)
@pytest.mark.parametrize("name", ["model.safetensors", "trainer.safetensors"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_works(tiny, finished, copy, name, damage):
    file = nb.Run(copy).checkpoint_file(name)
    file.write_bytes(damage(file.read_bytes()))
    before = contents(copy)
    with pytest.raises(nb.NeurobenchError, match=f"step-0000012: damaged checkpoint .{name}"):
        nb.train(tiny.override({"train.steps": 20}), copy)
    assert contents(copy) == before
    shutil.rmtree(file.parent)
    assert nb.Run(copy).status == "interrupted"
    assert_same_bits(nb.train(tiny, copy), finished)


def test_a_full_disk_during_a_save_loses_nothing(tiny, finished, tmp_path, monkeypatch):
    write = Path.write_bytes

    def until_full(path, data):
        if "0000008" in str(path) and path.name == "trainer.safetensors":
            write(path, data[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", until_full)
        nb.train(tiny, tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-0000000", "step-0000004"]
    assert_same_bits(nb.train(tiny, tmp_path), finished)


@pytest.mark.parametrize("damage", ["missing", "cut", "zeroed"])
@pytest.mark.parametrize(
    "name",
    ["config.json", "code.json", "provenance.json", "status.json", "scores.json", "metrics.jsonl", "tokenizer.json"],
)
def test_a_damaged_file_is_named_or_made_again(tiny, finished, copy, name, damage):
    data = (copy / name).read_bytes()
    (copy / name).unlink()
    if damage != "missing":
        (copy / name).write_bytes(data[: len(data) // 2] if damage == "cut" else bytes(len(data)))
    before = contents(copy)
    if damage == "missing" and name in ("status.json", "scores.json"):
        assert_same_bits(nb.train(tiny, copy, progress=False), finished)
        return
    for cfg in (tiny, tiny.override({"train.lr": 0.5})):
        with pytest.raises(nb.NeurobenchError, match=f"{name}: is damaged|holds no run"):
            nb.train(cfg, copy)
    assert contents(copy) == before


def test_older_weights_never_stand_in_for_a_lost_last_checkpoint(finished, copy, tmp_path):
    shutil.rmtree(copy / "checkpoints/step-0000012")
    run = nb.Run(copy)
    for use in (
        run.model,
        run.generate,
        lambda: nb.evaluate(run),
        lambda: nb.train(child_of(copy), tmp_path / "child"),
    ):
        with pytest.raises(nb.NeurobenchError, match="last checkpoint is missing"):
            use()
    assert run.scores == finished.scores and run.generate("Ada", 9, step=8, seed=0)


def test_any_kept_checkpoint_can_be_sampled_or_started_from(finished, tmp_path):
    child = create_run(child_of(finished.path, {"train.init_step": 4}), tmp_path)
    torch.testing.assert_close(child.model().state_dict(), finished.model(4).state_dict(), rtol=0, atol=0)
    early = child.generate("Ada", 40, seed=0)
    result = CliRunner().invoke(app, ["generate", str(finished.path), "Ada", "--max-tokens=40", "--seed=0", "--step=4"])
    assert result.output.strip() == early.strip() != finished.generate("Ada", 40, seed=0).strip()
    with pytest.raises(nb.NeurobenchError, match="the parent's weights"):
        nb.train(child_of(finished.path, {"train.init_step": 8}), tmp_path)


def test_the_untrained_control_of_a_fine_tuned_run_is_not_its_parent(finished, tmp_path):
    child = nb.train(child_of(finished.path, {"train.seed": 42}), tmp_path, progress=False)
    ours, parents = (nb.analysis.specialisation(run, [12], max_tokens=256) for run in (child, finished))
    assert ours.initial_selectivity.equals(parents.initial_selectivity)
    assert not ours.initial_selectivity.equals(parents.selectivity)


def test_a_finished_child_is_not_passed_off_as_that_of_a_longer_parent(tiny, copy, tmp_path):
    child = nb.train(cfg := child_of(copy), tmp_path / "child", progress=False)
    nb.train(tiny.override({"train.steps": 20}), copy, progress=False)
    with pytest.raises(nb.NeurobenchError, match="the parent's weights"):
        nb.train(cfg, child.path)
    assert nb.train(cfg.override({"train.init_step": 12}), child.path).scores == child.scores


def test_a_bank_with_tied_weights_is_saved(tiny, tmp_path):
    @nb.register_bank("tied")
    class Tied(nb.Bank):
        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.first = self.second = self.linear(shape.d_model, shape.d_model)

        def forward(self, x, state, span):
            return self.second(self.first(x).relu()), {}

    assert nb.train(tiny.override({"model.bank": "tied"}), tmp_path).generate("Ada", 3)


def test_a_newer_format_is_refused(copy):
    (copy / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(nb.NeurobenchError, match="upgrade neurobench"):
        nb.Run(copy)


def test_a_moved_run_samples_without_its_corpus(finished, copy, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"data": config["data"] | {"source": "gone.txt"}}))
    assert nb.Run(copy).generate("Ada", 30, seed=1) == finished.generate("Ada", 30, seed=1)


def test_a_prompt_is_continued_as_the_whole_text_would_be(finished):
    import torch

    text = finished.generate("The cat", 40, temperature=0)
    ids = finished.tokenizer.encode(text)
    assert len(ids) == 47 and finished.model()(torch.tensor([ids]))[0][0, 6:-1].argmax(1).tolist() == ids[7:]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [("Ada ☃", {}, "'☃' was not in"), ("Ada", {"top_p": 0}, "top_p"), ("Ada", {"temp": 1}, "temp")],
)
def test_bad_sampling_input_is_named(finished, prompt, options, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        finished.generate(prompt, **options)


def test_a_plugin_is_saved_but_never_run_unasked(tiny, tmp_path):
    plugin, marker = tmp_path / "mine.py", tmp_path / "ran"
    plugin.write_text(f"{PLUGIN}\nopen({str(marker)!r}, 'w').close()\n")
    nb.load_plugin(plugin)
    cfg = tiny.override({"model.bank": "leaky", "model.keep": 0.5})
    sample = nb.train(cfg, tmp_path / "run").generate("Ada", 9, seed=0)
    marker.unlink(), banks.pop("leaky")

    run = nb.Run(tmp_path / "run")
    assert run.config.model.keep == 0.5 and len(run.metrics) == 4
    with pytest.raises(nb.NeurobenchError, match="not registered.*--plugin"):
        run.model()
    assert not marker.exists()

    plugin.write_text(PLUGIN.replace("tanh", "relu"))
    nb.load_plugin(plugin)
    with pytest.raises(nb.NeurobenchError, match="was edited"):
        run.model()
    with pytest.raises(nb.NeurobenchError, match="a layer's source"):
        nb.train(cfg, run.path)
    nb.load_plugin(run.path / "plugin.py")
    assert run.generate("Ada", 9, seed=0) == sample


def test_editing_a_cell_that_a_bank_leans_on_makes_a_new_run(tiny, tmp_path):
    bank = PLUGIN.replace("self.up(x).tanh()", "squash(self.up(x))")
    cells = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
for cell in [
    "GAIN = 1",
    "import torch\\ndef squash(x):\\n    return torch.tanh(GAIN * x)",
    {bank!r} + "cfg = nb.Config.load('quick', {{**given, 'model.bank': 'leaky'}})",
    "paths = [nb.train(cfg).path, nb.train(cfg).path]",
    "GAIN = 2",
    "print(*paths, nb.train(cfg).path)",
]:
    shell.user_ns["given"] = {dict(tiny.given) | {"data.source": tiny.data.source}!r}
    shell.run_cell(cell, store_history=True).raise_error()
"""
    result = subprocess.run([sys.executable, "-c", cells], cwd=tmp_path, capture_output=True, text=True)
    first, again, edited = result.stdout.split()
    assert first == again != edited
    nb.load_plugin(tmp_path / edited / "plugin.py")
    run = nb.Run(tmp_path / edited)
    assert "GAIN = 2" in run.plugin_source and "cfg" not in run.plugin_source and run.generate("Ada", 3)


def child_of(parent, overrides=None):
    return nb.Config.load(parent / "config.json", {"train.init_from": parent, "train.seed": 1} | (overrides or {}))


def test_a_child_starts_from_its_parent_and_goes_on_without_it(copy, tmp_path, monkeypatch):
    cfg = child_of(copy, {"model.n_layers": 3})
    unbroken, created = nb.train(cfg, tmp_path / "unbroken"), create_run(cfg, tmp_path / "created")
    parent, first = nb.Run(copy).model().state_dict(), created.model().state_dict()
    assert created.step == 0 and first.keys() > parent.keys()
    torch.testing.assert_close(first, nb.build_model(created.config).state_dict() | parent, rtol=0, atol=0)
    shutil.rmtree(copy)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty cache"))
    assert created.corpus().fingerprint == unbroken.provenance["data_fingerprint"]
    assert_same_bits(nb.train(created.config, created.path), unbroken)


def test_a_parent_is_known_by_its_weights_and_not_its_path(tiny, finished, copy, tmp_path):
    assert run_folder(child_of(copy)) == run_folder(child_of(finished.path))
    child = create_run(child_of(copy), tmp_path / "child")
    nb.train(tiny.override({"train.steps": 13}), copy)
    assert run_folder(child_of(copy, {"train.steps": 12})) != run_folder(child_of(finished.path))
    assert create_run(child.config, child.path).provenance["parent_weights"] == child.provenance["parent_weights"]
    other = create_run(tiny, tmp_path / "other")
    with pytest.raises(nb.NeurobenchError, match="holds a different run: the parent's weights"):
        nb.train(child.config.override({"train.init_from": other}), child.path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.n_layers": 1}, r"parent's blocks\.1\..* has no place"),
        ({"model.d_hidden": 24}, "has the shape"),
        ({"train.init_from": "nowhere"}, "nowhere is not a run folder"),
        ({"data.tokenizer": "byte"}, "data.tokenizer: cannot act here"),
        ({"data.source": "recall", "data.pairs": 2, "data.documents": 20}, "parent's tokens are not those of"),
    ],
)
def test_a_parent_that_does_not_fit_is_refused_before_anything_is_written(finished, tmp_path, overrides, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        nb.train(child_of(finished.path, overrides), tmp_path / "child")
    assert not (tmp_path / "child").exists()
