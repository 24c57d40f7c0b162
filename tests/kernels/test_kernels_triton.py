"""Runs the cases of every `test_<name>_kernel.py` in Triton's interpreter, which is chosen at import."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

pytest.importorskip("triton")
FILES = [path for path in sorted(ROOT.glob("tests/**/test_*_kernel.py")) if "OnBackends" in path.read_text()]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_kernel_agrees_in_the_interpreter(path):
    arguments = [sys.executable, "-m", "pytest", path, "-k", "on_interpreter", "-p", "no:cacheprovider"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(arguments, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
