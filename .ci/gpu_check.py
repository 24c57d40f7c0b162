"""`make gpu-wheels` and `make gpu-check`: the GPU tests and benchmarks on a machine that has only torch and its usual
companions (numpy, safetensors, tokenizers, tqdm), with no network, Jupyter or Rust."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS, RESULTS = ROOT / ".gpu-wheels", Path(os.environ.get("RESULTS", ROOT / "gpu-check"))
SECONDS = 470
NEEDED = ["pydantic", "typer", "pytest", "pytest-xdist", "hypothesis", "einops"]
PEERS = ["fla-core", "accelerated-scan"]  # without their dependencies, which would bring another torch
FOR_JOBS = ["papermill", "ipykernel"]
FOR_REPORTS = ["seaborn", "statsmodels", "patsy", "formulaic"]  # on the machine's own pandas, scipy and matplotlib


def fetch(papermill: bool, python_version: str) -> None:
    platforms = [f"--platform=manylinux{name}_x86_64" for name in ("2014", "_2_28")]
    target = [f"--dest={WHEELS}", f"--python-version={python_version}", "--only-binary=:all:", *platforms]
    for packages in (NEEDED + FOR_JOBS * papermill, ["--no-deps", *PEERS, *FOR_REPORTS * papermill]):
        subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", *target, *packages], check=True)


def stage(name: str, arguments: list[str], environment: dict[str, str], deadline: float) -> str:
    """Run Python with `arguments`, into a log of its own, and say how it went."""
    started = time.monotonic()
    with (RESULTS / f"{name}.log").open("w") as log:
        options = {"env": environment, "cwd": ROOT, "stdout": log, "stderr": log, "start_new_session": True}
        with subprocess.Popen([sys.executable, *arguments], **options) as process:
            try:
                outcome = "failed" if process.wait(max(1, deadline - started)) else "passed"
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                outcome = "out of time"
    print(f"{name}: {outcome} after {time.monotonic() - started:.0f} s; see {log.name}", flush=True)
    return outcome


def run(device: str) -> None:
    deadline = time.monotonic() + SECONDS
    RESULTS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for wheel in WHEELS.glob("*.whl"):
            shutil.unpack_archive(wheel, scratch, "zip")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), scratch]), "XDG_CACHE_HOME": scratch}
        probe = "from neurobench.trainer.devices import pick_device; import sys; pick_device(sys.argv[1])"
        if stage("device", ["-c", probe, device], environment, deadline) != "passed":
            sys.exit((RESULTS / "device.log").read_text().splitlines()[-1])
        small = ["--small"] if device == "cpu" else []
        bench = ["-m", "neurobench", "bench", f"--device={device}", *small, f"--out={RESULTS / 'figures.json'}"]
        files = ["tests/test_gpu.py", *map(str, sorted(ROOT.glob("tests/**/test_*_kernel.py")))]
        tests = ["-m", "pytest", "-n", "auto", "--maxprocesses=8", "-k", "test_gpu or on_gpu", *files]
        outcomes = {"tests": stage("tests", tests, environment, deadline - 280)}
        papermill = subprocess.run([sys.executable, "-c", "import papermill"], env=environment, capture_output=True)
        if papermill.returncode == 0:
            job = ["-m", "neurobench", "run", "train", f"train.device={device}", f"--out={scratch}/job"]
            outcomes["job"] = stage("job", job, environment, deadline - 230)
        outcomes["bench"] = stage(
            "bench", [*bench, "bank", "step", "scan", "decode", "synapses"], environment, deadline
        )
    (RESULTS / "outcomes.json").write_text(json.dumps(outcomes, indent=2) + "\n")
    print((RESULTS / "bench.log").read_text())
    sys.exit(set(outcomes.values()) != {"passed"})


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("action", choices=["fetch", "run"])
parser.add_argument("--papermill", action="store_true", help="also fetch what the train job needs")
parser.add_argument("--python-version", default="3.12", help="of the GPU machine")
parser.add_argument("--device", default="cuda", help="`cpu` rehearses the stages at tiny sizes")
given = parser.parse_args()
fetch(given.papermill, given.python_version) if given.action == "fetch" else run(given.device)
