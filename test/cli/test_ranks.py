"""Splits over several processes, which talk over the loopback interface."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
import torch_cleave
import torchscript
from torch import nn
from torch.testing import assert_close

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
LAYER_BYTES = 256 * 256 * 4


class Layers(nn.Module):
    """Its list, its in-place operators and its tied weight all cross between ranks."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(4))

    def forward(self, x):
        seen = [x]
        for layer in self.layers:
            seen.append(layer(seen[-1]).relu_())
        if len(seen[-1]) == 13:
            raise ValueError("unlucky")
        return {"last": seen[-1] @ self.layers[0].weight, "all": torch.stack(seen).to(torch.bfloat16)}


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    model = Layers().eval().requires_grad_(False)
    torchscript.script(model).save(tmp_path / "model.pt")
    return model


def split(cleave, ranks, *more):
    devices = [f"--device=cpu@{rank}" for rank in range(ranks)]
    names = [f"cpu@{layer * ranks // 4}".removesuffix("@0") for layer in range(4)]
    pins = [f"--pin=layers.{layer}={name}" for layer, name in enumerate(names)]
    return cleave("split", "model.pt", "--input=2x256", *devices, *pins, "-o", "split.pt", *more)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def start(tmp_path):
    """Starts one process for each command, as ranks."""
    started = []

    def start_ranks(*commands, size=None):
        shared = os.environ | LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": str(size or len(commands))}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
        ranks = [subprocess.Popen(each, env=shared | {"RANK": str(i)}, **pipes) for i, each in enumerate(commands)]
        started.extend(ranks)
        return ranks

    yield start_ranks
    for process in started:
        process.kill()
        process.communicate()


def errors_of(ranks):
    errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [1] * len(ranks), errors
    return errors


def run(path="split.pt", *more):
    return ["cleave", "run", path, "--input=2x256", *more]


REQUESTS = """
import sys, torch, torch_cleave
with torch_cleave.Pipeline("split.pt", backend=sys.argv[1] or None) as pipeline:
    if pipeline.rank == 0:
        futures = [pipeline.submit(x) for x in torch.load("batches.pt")]
        torch.save([str(f.exception()) if f.exception() else f.result() for f in futures], "results.pt")
"""


@pytest.mark.parametrize(("ranks", "backend"), [(2, "gloo"), (4, "")])
def test_ranks_under_torchrun_give_the_originals_results_from_their_own_weights(cleave, model, ranks, backend):
    split(cleave, ranks)
    for rank in range(ranks):  # Its own layers, and perhaps the tied one.
        assert (cleave.folder / f"split.rank{rank}.pt").stat().st_size < (4 // ranks + 1.2) * LAYER_BYTES
    batches = [torch.randn(rows, 256) for rows in (2, 13, 0, 700)] + [torch.randn(256, 5).T]
    torch.save(batches, cleave.folder / "batches.pt")
    (cleave.folder / "submit.py").write_text(REQUESTS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "submit.py", backend]
    done = subprocess.run(torchrun, cwd=cleave.folder, env=os.environ | LOOPBACK, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    results = torch.load(cleave.folder / "results.pt")
    assert "unlucky" in results.pop(1)
    assert_close(results, [model(x) for x in batches if len(x) != 13])


def test_the_command_runs_on_ranks_and_a_share_refuses_to_run_alone(cleave, model, start):
    split(cleave, 2)
    torch.save((torch.ones(3, 256),), cleave.folder / "x.pt")
    ranks = start(*[["cleave", "run", "split.pt", "--inputs=x.pt", "-o", "y.pt"]] * 2)
    assert [(rank.communicate(timeout=120)[0] != "", rank.returncode) for rank in ranks] == [(True, 0), (False, 0)]
    assert_close(torch.load(cleave.folder / "y.pt", weights_only=False), model(torch.ones(3, 256)))
    assert "torchrun" in cleave.error(*run()[1:])
    with pytest.raises(torch.jit.Error, match="one rank's share"):
        torchscript.load(cleave.folder / "split.rank1.pt")(torch.ones(3, 256))


def test_each_rank_holds_its_own_shards_and_runs_its_own_chunks(cleave, start):
    table = nn.Embedding(8000, 32)  # 1,000 KiB, and the wide layer's activations take as much.
    model = nn.Sequential(table, nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 4)).requires_grad_(False)
    torchscript.script(model).save(cleave.folder / "model.pt")
    tokens = torch.randint(8000, (250,))
    torch.save((tokens,), cleave.folder / "x.pt")
    devices = [f"--device=sim:0@{rank}=800KiB" for rank in range(2)]
    cleave("split", "model.pt", "--inputs=x.pt", *devices, "-o", "split.pt")
    cuts = cleave("show", "split.rank0.pt")["cuts"]
    assert cuts["shards"]
    assert cuts["chunks"]
    assert max((cleave.folder / f"split.rank{rank}.pt").stat().st_size for rank in range(2)) < 800 * 1024
    ranks = start(*[["cleave", "run", "split.pt", "--inputs=x.pt", "-o", "y.pt"]] * 2)
    assert [(rank.communicate(timeout=120)[1], rank.returncode) for rank in ranks] == [("", 0)] * 2
    assert_close(torch.load(cleave.folder / "y.pt", weights_only=False), model(tokens))


def test_wrong_files_and_missing_ranks_are_refused_on_every_rank(cleave, model, start):
    split(cleave, 2, "--stage-prefix=other_")
    (cleave.folder / "split.rank1.pt").rename(cleave.folder / "other.pt")
    split(cleave, 2)
    for commands, size, cause in [
        ([run(), run("other.pt")], 2, "rank 0 and rank 1 are from different plans"),
        ([run(), run("split.rank0.pt")], 2, "rank 1 has the file of rank 0"),
        ([run()], 1, "for 2 ranks, and WORLD_SIZE is 1"),
        ([run("split.pt", "--timeout=0.5")], 2, "rank 1 did not join"),
    ]:
        assert all(cause in error for error in errors_of(start(*commands, size=size))), cause


def test_restarted_ranks_meet_in_the_old_store_whatever_their_counts_of_restarts(cleave, model):
    split(cleave, 2)
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = os.environ | LOOPBACK | {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for counts in [(0, 0), (1, 0), (1, 1)]:
        own = [
            {"RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": str(count), "WORLD_SIZE": "2"}
            for rank, count in enumerate(counts)
        ]
        ranks = [
            subprocess.Popen(run("split.pt", "--timeout=60"), cwd=cleave.folder, env=shared | each) for each in own
        ]
        assert [rank.wait(120) for rank in ranks] == [0, 0]


ENDLESS = """
import torch, torch_cleave
with torch_cleave.Pipeline("split.pt", timeout=5) as pipeline:
    print(pipeline.submit(torch.ones(2, 256)).result()["last"].shape, flush=True)
    while True:
        pipeline.submit(torch.ones(2, 256)).result()
"""


@pytest.mark.parametrize(
    ("victim", "blow", "words"),
    [(2, signal.SIGKILL, "died"), (0, signal.SIGKILL, "died"), (1, signal.SIGSTOP, "stalled")],
)
def test_a_dead_or_stalled_rank_is_named_by_all_the_others(cleave, model, start, victim, blow, words):
    split(cleave, 3)
    ranks = start([sys.executable, "-c", ENDLESS], *[run("split.pt", "--timeout=60")] * 2)
    assert "256" in ranks[0].stdout.readline()
    ranks.pop(victim).send_signal(blow)
    assert all(f"rank {victim} has {words}" in error for error in errors_of(ranks))


def test_a_loop_stays_on_one_rank():
    class Looping(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            for _ in range(len(x)):
                x = self.b(self.a(x))
            return x

    with pytest.raises(torch_cleave.Error, match="stays on one rank"):
        torch_cleave.plan(
            torchscript.script(Looping()), torch.ones(2, 4), devices=["cpu", "cpu@1"], pin={"a": "cpu", "b": "cpu@1"}
        )
