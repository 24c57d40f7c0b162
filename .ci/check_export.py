"""Fails if the package is not exactly what the notebooks export: a stale, hand-edited, orphaned or misplaced module."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def modules(root: Path) -> dict[Path, str]:
    return {path.relative_to(root): path.read_text(encoding="utf-8") for path in root.glob("neurobench/**/*.py")}


def module_at(notebook: Path) -> str:
    """The module that a notebook's path stands for, the ordering digits aside."""
    names = [re.sub(r"^\d+_", "", part) for part in notebook.relative_to(ROOT / "nbs").with_suffix("").parts]
    return ".".join(names[:-1] + [{"index": "__init__", "main": "__main__"}.get(names[-1], names[-1])])


for notebook in ROOT.glob("nbs/**/[0-9]*.ipynb"):
    declared = re.search(r'"#\| default_exp ([\w.]+)', notebook.read_text(encoding="utf-8"))
    if declared and declared[1] != module_at(notebook) and ".ipynb_checkpoints" not in notebook.parts:
        sys.exit(f"{notebook.relative_to(ROOT)} exports {declared[1]}, but its path stands for {module_at(notebook)}")

with tempfile.TemporaryDirectory() as scratch:
    shutil.copytree(ROOT / "nbs", Path(scratch, "nbs"), ignore=shutil.ignore_patterns("_quarto.yml"))
    shutil.copy(ROOT / "pyproject.toml", scratch)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=scratch, check=True)
    exported, committed = modules(Path(scratch)), modules(ROOT)

if differing := sorted(path for path in exported | committed if exported.get(path) != committed.get(path)):
    sys.exit(f"Not as the notebooks export (run `make export`, delete orphans): {', '.join(map(str, differing))}")
print(f"{len(exported)} modules match their notebooks.")
