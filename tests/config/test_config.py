import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import neurobench as nb
from neurobench.config.machine import machine
from neurobench.config.presets import PRESETS

KEYS = sorted(nb.Config.load("squishy").flat())
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6), st.lists, max_leaves=3
)


@given(st.dictionaries(st.sampled_from(KEYS) | st.text(max_size=8), ANYTHING, max_size=3))
def test_any_override_gives_a_config_that_round_trips_or_a_one_line_error(overrides):
    try:
        cfg = nb.Config.load("squishy", overrides)
    except nb.NeurobenchError as error:
        assert "\n" not in str(error)
    else:
        assert nb.Config.stored(json.loads(json.dumps(cfg.nested()))).override({}) == cfg


@pytest.mark.parametrize("preset", PRESETS)
def test_values_typed_as_text_mean_the_same(preset):
    cfg = nb.Config.load(preset)
    as_text = {key: str(value) for key, value in cfg.flat().items()}
    assert cfg.override(as_text) == cfg


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.bnak": "gated"}, "model.bnak: no such setting; did you mean 'model.bank'"),
        ({"lr": 1}, "did you mean 'train.lr'"),
        ({"model.bank": "selectve"}, "no bank named 'selectve'; did you mean 'selective'"),
        ({"train.steps": 2.5}, "train.steps: input should be a valid integer"),
        ({"train.steps": True}, "train.steps: input should be a number"),
        ({"train.lr": "nan"}, "train.lr: input should be a finite number"),
        ({"train.lr": "0,001"}, "train.lr: input should be a valid number"),
        ({"train.carry_state": "perhaps"}, "train.carry_state"),
        ({"train.precision": "fp8"}, "train.precision: input should be 'auto'"),
        ({"model.n_kv_heads": 3}, "must divide model.n_heads"),
        ({"model.bank": "memoryless", "model.half_life_max": 9}, "model.half_life_max: cannot act"),
        ({"model.positions": "learned", "model.rope_theta": 9}, "cannot act here, because model.positions is learned"),
        ({"data.max_tokens": 99}, "cannot act here, because data.source is stories"),
        ({"model.positions": "learned", "train.carry_state": True}, "train.carry_state"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(nb.NeurobenchError, match=message):
        nb.Config.load("quick", overrides)


def test_a_setting_cannot_act_while_its_prerequisite_is_off():
    @nb.register_bank("noisy")
    class Noisy(nb.Bank):
        class Settings(nb.Settings):
            section = "synapse"
            noise: float = nb.setting(0.0, "Size", off=0)
            colour: float = nb.setting(1.0, "Slope", requires="synapse.noise")

    cfg = nb.Config.load("quick", {"model.bank": "noisy", "synapse.noise": 1, "synapse.colour": 2})
    assert cfg.synapse.colour == 2 and "synapse.colour" not in cfg.override({"synapse.noise": 0}).flat()
    with pytest.raises(nb.NeurobenchError, match="because synapse.noise is off"):
        cfg.override({"synapse.noise": 0, "synapse.colour": 3})


def test_a_subset_is_not_inherited_by_another_source():
    assert nb.Config.load("large", {"data.source": "mine.txt"}).data.subset is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", '\ufeffpreset = "quick"\r\n[train]\r\nsteps = 7\r\n'),
        ("b.JSON", '\ufeff{"preset": "quick", "train.steps": "7"}'),
    ],
)
def test_files_as_windows_saves_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert nb.Config.load(tmp_path / name) == nb.Config.load("quick", {"train.steps": 7})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[train\n", "line 1"),
        (b"# to do", "sets nothing"),
        (b"[train]\nstep = 3", "train.step: no such setting"),
        (b'preset = "quik"', "did you mean 'quick'"),
        ("x".encode("utf-16"), "cannot be decoded"),
    ],
)
def test_bad_files_are_named(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(nb.NeurobenchError, match=message):
        nb.Config.load(tmp_path / "a.toml")


def test_settings_ini_is_found_from_below_and_checked(tmp_path, monkeypatch):
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    (tmp_path / "below/settings.ini").write_text("[DEFAULT]\nlib_name = another project")
    (tmp_path / "settings.ini").write_bytes("\ufeff[neurobench]\r\nCache = 100% mine ; fast disk\r\n".encode())
    assert machine().cache == tmp_path / "100% mine"
    (tmp_path / "settings.ini").write_text("[neurobench]\ndevise = cpu")
    with pytest.raises(nb.NeurobenchError, match="did you mean 'device'"):
        machine()


def test_configs_help_and_listing_runs_load_no_torch(finished):
    script = f"""
import sys, neurobench as nb
from neurobench.cli.app import app
nb.Config.load("squishy")
for arguments in (["--help"], ["runs", {str(finished.path)!r}], ["settings"]):
    app(arguments, standalone_mode=False)
assert "torch" not in sys.modules
"""
    assert (
        "finished" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    )
