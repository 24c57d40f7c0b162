"""Fails if the package is not exactly what the notebooks export: a stale, hand-edited or orphaned module."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def modules(root: Path) -> dict[Path, str]:
    return {path.relative_to(root): path.read_text(encoding="utf-8") for path in root.glob("neurobench/**/*.py")}


with tempfile.TemporaryDirectory() as scratch:
    shutil.copytree(ROOT / "nbs", Path(scratch, "nbs"), ignore=shutil.ignore_patterns("_quarto.yml"))
    shutil.copy(ROOT / "pyproject.toml", scratch)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=scratch, check=True)
    exported, committed = modules(Path(scratch)), modules(ROOT)

if differing := sorted(path for path in exported | committed if exported.get(path) != committed.get(path)):
    sys.exit(f"Not as the notebooks export (run `make export`, delete orphans): {', '.join(map(str, differing))}")
print(f"{len(exported)} modules match their notebooks.")
