"""Two gloo processes on the loopback interface."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from helpers import TINY, assert_near, assert_same_bits, cli, contents, wait_for, words

import neurobench as nb
from neurobench.neurons.stateful.layer import Selective

LONGER = {
    "train.steps": 150,
    "train.save_every": 30,
    "train.eval_every": 75,
    "model.dropout": 0.1,
    "train.carry_state": True,
}


def torchrun(overrides, out):
    meeting = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *meeting,
        "-m",
        "neurobench",
        "train",
        *words(overrides),
        "--out",
        out,
    ]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
    }
    return subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def assert_same_training(two, one, tolerance):
    for name, weight in one.model().state_dict().items():
        assert_near(two.model().state_dict()[name], weight, tolerance, name)
    columns = ["step", "loss", "grad_norm", "val_loss"]
    assert two.metrics[columns].to_numpy() == pytest.approx(one.metrics[columns].to_numpy(), rel=tolerance, nan_ok=True)
    assert two.scores["tokens"] == one.scores["tokens"] and two.scores["loss"] == pytest.approx(
        one.scores["loss"], rel=tolerance
    )


def test_two_ranks_match_one_process(tiny, tmp_path):
    overrides = {"train.optimizer": "adamw", "train.grad_accum": 2, "train.carry_state": True, "train.bucket_mb": 0.005}
    process = torchrun(TINY | overrides | {"data.source": tiny.data.source}, tmp_path / "two")
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0 and output.count("finished 12 steps") == 1 and "FutureWarning" not in output, output
    two = nb.Run(tmp_path / "two")
    assert [start["processes"] for start in two.provenance["starts"]] == [2]
    assert_same_training(two, nb.train(tiny.override(overrides), tmp_path / "one"), 1e-4)


def test_a_bank_from_a_cell_with_statistics_and_an_idle_part(tiny, tmp_path):
    import torch

    @nb.register_bank("counting")
    class Counting(Selective):
        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.idle = torch.nn.Parameter(torch.ones(3))
            self.register_buffer("tokens", torch.zeros(()))

        def forward(self, x, state, span):
            return nb.Output(*super().forward(x, state, span), statistics={"tokens": x.new_ones(x.shape[:2]).sum()})

        def between_steps(self, step):
            self.tokens += step.statistics["tokens"]

    cfg = tiny.override({"model.bank": "counting", "train.optimizer": "adamw", "train.reduce_precision": "bf16"})
    two, one = nb.train(cfg, tmp_path / "two", processes=2), nb.train(cfg, tmp_path / "one")
    assert two.model().blocks[0].bank.tokens == 12 * 4 * 16
    assert two.scores["loss"] == pytest.approx(one.scores["loss"], rel=1e-2)
    assert two.scores["loss"] != pytest.approx(one.scores["loss"], rel=1e-6), "16-bit sums round"


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_two_ranks_go_through_a_split_and_a_merge_with_a_starved_expert(tiny, tmp_path, optimizer):
    import torch

    from neurobench.experts.layer import MixtureOfExperts

    @nb.register_bank("starving")
    class Starving(MixtureOfExperts):
        """Its second expert gets no token, and it compares all that it holds across the ranks at every step."""

        def __init__(self, shape, settings):
            super().__init__(shape, settings)
            self.bias[:, 1] = -1e4

        def between_steps(self, end):
            super().between_steps(end)
            assert self.lineage.step > 4 or end.statistics["shares"][1] == 0
            if torch.distributed.is_initialized():
                torch.distributed.all_gather_object(held := [None, None], self.state_dict())
                torch.testing.assert_close(*held, rtol=0, atol=0)

    moe = {"splitmerge_warmup": 4, "splitmerge_every": 4, "splitmerge_ramp": 3, "merge_health_max": 0.75}
    moe |= {"max_experts": 6, "balance_loss": 0}  # that loss is each process's own, so one process would differ
    options = {"model.bank": "starving", "moe": moe, "train.optimizer": optimizer}
    two = nb.train(tiny.override(options), tmp_path / "two", processes=2)
    assert two.status == "finished"
    for block in two.model().blocks:
        family = block.bank.lineage.family()
        assert (family[1]["fate"], family[1]["died"], family[4]["born"]) == ("merge", 4, 4)
    one = nb.train(tiny.override(options), tmp_path / "one")
    assert two.scores["loss"] == pytest.approx(one.scores["loss"], rel=1e-3)


def test_a_killed_or_stopped_rank_leaves_a_run_that_resumes_to_the_same_bits(tiny, tmp_path):
    overrides, out = TINY | LONGER | {"data.source": tiny.data.source}, tmp_path / "broken"
    for step, number in ((30, signal.SIGKILL), (90, signal.SIGTERM)):
        process = torchrun(overrides, out)
        wait_for((out / f"checkpoints/step-{step:07d}").exists, process)
        next(child for child in psutil.Process(process.pid).children() if child.environ()["RANK"] == "1").send_signal(
            number
        )
        process.communicate(timeout=60)
        run = nb.Run(out)
        assert process.returncode != 0 and run.status == "interrupted" and run.generate("Ada", 3)
        assert run.step > step or number == signal.SIGKILL, "SIGTERM to one rank makes all save"
    assert torchrun(overrides, out).communicate(timeout=120) and nb.Run(out).status == "finished"
    unbroken = torchrun(overrides, tmp_path / "unbroken")
    unbroken.communicate(timeout=120)
    assert_same_bits(nb.Run(out), nb.Run(tmp_path / "unbroken"))


def test_a_job_launches_ranks_through_one_parameter_and_relays_a_refusal(tiny, tmp_path):
    result = cli("run", "train", *words(TINY | {"data.source": tiny.data.source}), "processes=2", "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    assert nb.Run(tmp_path).provenance["starts"][0]["processes"] == 2 and (tmp_path / "report.html").exists()
    before = contents(tmp_path)
    with pytest.raises(nb.NeurobenchError, match="holds a different run: train.lr"):
        nb.train(tiny.override({"train.lr": 0.5}), tmp_path, processes=2)
    with pytest.raises(nb.NeurobenchError, match=r"processes \(3\) must be a positive divisor"):
        nb.train(tiny, tmp_path, processes=3)
    assert contents(tmp_path) == before
