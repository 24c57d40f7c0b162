"""Runs `triton_cases.py`, each half in a process of its own, since Triton picks its interpreter at import."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

pytest.importorskip("triton")


def test_every_kernel_agrees_in_the_interpreter_and_compiles_for_sm_89_and_sm_90():
    def start(cases, interpret):
        arguments = [sys.executable, "-m", "pytest", f"tests/triton_cases.py::{cases}", "-p", "no:cacheprovider"]
        environment = os.environ | {"TRITON_INTERPRET": interpret, "OMP_NUM_THREADS": "1"}
        return subprocess.Popen(arguments, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)

    halves = [start("TestInterpreted", "1"), start("TestCompiled", "0")]
    for half, (output, _) in [(half, half.communicate()) for half in halves]:
        assert half.returncode == 0, output
