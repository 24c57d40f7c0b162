"""Runs every job and the main commands, tiny, on this checkout's package with this interpreter's libraries.

`make lowest` calls it in an environment that has the lowest versions that pyproject.toml allows.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import chdir
from pathlib import Path

import pandas as pd

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = [sys.executable, "-m", "neurobench"]
TINY = "model.d_model=16 model.context=64 train.steps=8 train.batch_size=4 train.warmup=2 train.eval_tokens=256"
STORIES = f"{TINY} data.documents=200"
LOGGERS = "train.tensorboard=true train.wandb_project=lowest"
COMMANDS = [
    "--help",
    "run --help",
    f"run compare {STORIES} arms=swiglu,selective seeds=2 lrs=2 workers=1 --out study",
    "stats study/results.csv",
    f"run train {STORIES} {LOGGERS} model.attention=synaptic model.bank=moe --out run",
    "run evaluate run=run max_length=64 tokens=512 trials=2 depths=1 --out scores",
    f"run tune {STORIES} space=optimizer evaluations=8 population=4 seeds=2 gate=false workers=0 --out search",
    "generate run One --max-tokens 8",
    "prepare data.source=table.parquet",
    "prepare data.source=hf:dataset",
    f"train {TINY} data.source=conversations.jsonl --out chat",
    "file study",
    "file search",
]


def write_corpora() -> None:
    lines = [f"Otter number {number} ate {number % 7} fish." for number in range(300)]
    Path("dataset").mkdir()
    for name in ("table.parquet", "dataset/train.parquet"):
        pd.DataFrame({"text": lines}).to_parquet(name)
    talks = [[{"role": "user", "content": "Who ate?"}, {"role": "assistant", "content": line}] for line in lines]
    Path("conversations.jsonl").write_text("".join(json.dumps(talk) + "\n" for talk in talks))


def run(words: str) -> bool:
    result = subprocess.run([*PROGRAM, *words.split()], capture_output=True, text=True)
    print(f"FAILED {words}\n{result.stderr[-3000:]}" if result.returncode else f"ok {words}", flush=True)
    return not result.returncode


def ask_the_server() -> None:
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*PROGRAM, "chat", "chat", "--web", "--port", "0"], **pipes) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stdout)
            address = next(filter(None, found))[0]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"<html" in opener.open(address).read()
            for stream in (False, True):
                body = {"messages": [{"role": "user", "content": "Who ate?"}], "max_tokens": 4, "stream": stream}
                headers = {"Content-Type": "application/json"}
                request = urllib.request.Request(f"{address}/v1/chat/completions", json.dumps(body).encode(), headers)
                assert b'"choices"' in opener.open(request).read()
        finally:
            server.terminate()
    print("ok chat --web")


with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
    os.environ.update(PYTHONPATH=str(ROOT), XDG_CACHE_HOME=scratch, HF_HOME=scratch, HF_HUB_OFFLINE="1")
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    write_corpora()
    passed = [run(words) for words in COMMANDS]
    ask_the_server()
sys.exit(not all(passed))
