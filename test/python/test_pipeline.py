import concurrent.futures
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
import torch_cleave
import torchscript
from torch import nn
from torch.testing import assert_close

HOSTS = [{"device": "cpu", "name": "a"}, {"device": "cpu", "name": "b"}]


class Pair(NamedTuple):
    hidden: torch.Tensor
    rows: int


class Checked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(inplace=True))

    def forward(self, x, scale: float = 1.0):
        if x.size(0) == 3:
            raise ValueError("three rows")
        return Pair(self.second(self.first(x)) * scale, x.size(0))


def split_of(model, **options):
    pin = {"first": "a", "second": "b"}
    return torch_cleave.split(torchscript.script(model), torch.randn(4, 8), devices=HOSTS, pin=pin, **options)


def test_futures_hold_results_or_the_models_own_exceptions():
    model, batches = Checked().eval(), [torch.randn(rows, 8) for rows in (1, 2, 3, 4, 50)]
    with torch_cleave.Pipeline(split_of(model, fuse=True)) as pipeline:
        futures = [pipeline.submit(x) for x in batches]
        by_keyword = pipeline.submit({"x": batches[0], "scale": 2})
        with pytest.raises(torch_cleave.Error, match="forward takes"):
            pipeline.submit(("text",))
    assert not concurrent.futures.wait(futures, timeout=0).not_done
    with pytest.raises(torch.jit.Error, match="three rows"):
        futures.pop(2).result()
    assert_close([future.result() for future in futures], [model(x) for x in batches if len(x) != 3])
    assert_close(by_keyword.result().hidden, model(batches[0], 2).hidden)
    assert {(each.requests, each.queued) for each in pipeline.counters()} == {(6, 0)}
    with pytest.raises(torch_cleave.Error, match=r"closed|cancelled"):
        pipeline.submit(batches[0])


def test_state_changes_in_the_order_of_submission():
    model, batches = Checked().train(), [torch.randn(4, 8) + i for i in range(50)]
    split = split_of(model)
    with torch_cleave.Pipeline(split, in_flight=8) as pipeline:
        futures = [pipeline.submit(x) for x in batches]
    assert_close([future.result() for future in futures], [model(x) for x in batches])
    assert_close(split.state_dict(), model.state_dict())


def test_a_scripted_norm_in_evaluation_mode_has_no_state_to_keep_in_order():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).eval(), torch.randn(9, 8)
    split = torch_cleave.split(torchscript.script(model), x, devices=HOSTS, pin={"0": "a", "1": "b"})
    with torch_cleave.Pipeline(split, micro_batches=4) as pipeline:
        assert_close(pipeline.submit(x).result(), model(x))


def test_threads_share_a_pipeline_and_an_exception_in_the_block_cancels_it():
    model, batches = Checked().eval(), [torch.randn(2, 8) for _ in range(200)]
    with pytest.raises(KeyError), torch_cleave.Pipeline(split_of(model)) as pipeline:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda x: pipeline.submit(x).result(), batches))
        left = [pipeline.submit(x) for x in batches]
        raise KeyError
    assert_close(results, [model(x) for x in batches])
    assert all(future.done() for future in left)


def test_a_callback_may_submit_more_than_there_is_room_for():
    model, x, later = Checked().eval(), torch.randn(20000, 8), concurrent.futures.Future()
    with torch_cleave.Pipeline(split_of(model), in_flight=1) as pipeline:
        pipeline.submit(x).add_done_callback(lambda _: later.set_result([pipeline.submit(x) for _ in range(3)]))
        assert_close(later.result(timeout=60)[-1].result(timeout=60), model(x))


def test_a_program_that_forgets_to_close_still_ends(tmp_path):
    torch_cleave.save(split_of(Checked().eval()), tmp_path / "split.pt")
    program = "import torch, torch_cleave; p = torch_cleave.Pipeline('split.pt'); f = p.submit(torch.ones(9, 8))\n"
    program += "f.add_done_callback(lambda f: print(f.result().rows))"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "9\n"), done.stderr


class Weighted(nn.Module):
    def forward(self, x, scale, mask):
        return x * scale * mask.unsqueeze(1)


class Lookup(nn.Module):
    def forward(self, ids, table):
        return table[ids]


class Unproved(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs).flip(0).flip(0)


def test_micro_batches_cut_only_the_arguments_that_are_a_batch():
    weighted = Weighted(), (torch.randn(8, 8), torch.randn(8), torch.randn(8))
    lookup = Lookup(), (torch.tensor([0, 1] * 4), torch.randn(8, 3))
    # Without the proof, trials show which of the first model's vectors is a batch. Either choice runs the second.
    for (model, inputs), trials, parts in [(weighted, 4, 4), (lookup, 2, 1)]:
        for hides_the_proof in (False, True):
            source = Unproved(model) if hides_the_proof else model
            split = torch_cleave.split(torchscript.trace(source, inputs), inputs, devices=["sim:0"])
            with torch_cleave.Pipeline(split, micro_batches=4, rows_are_independent=hides_the_proof) as pipeline:
                assert_close(pipeline.submit(inputs).result(), model(*inputs))
            assert pipeline.counters()[0].requests == (trials + parts if hides_the_proof else 4)


def test_micro_batches_do_not_take_a_bias_for_the_batch_that_an_earlier_request_had_there():
    class Sum(nn.Module):
        def forward(self, x, other):
            return x + other

    x = torch.randn(4, 4)
    split = torch_cleave.split(torchscript.script(Sum()), (x, x), devices=["sim:0"])
    with torch_cleave.Pipeline(split, micro_batches=4) as pipeline:
        for other in [torch.randn(4, 4), torch.randn(4)]:
            assert_close(pipeline.submit((x, other)).result(), x + other)


STUCK = """
import os, sys, time, torch, torch_cleave
x, split = torch.ones(2), torch_cleave.load(sys.argv[1])

with torch_cleave.Pipeline(split) as pipeline:
    if (child := os.fork()) == 0:
        try:
            pipeline.submit((x, 1))
        except torch_cleave.Error as error:
            sys.exit("forked" not in str(error))
    print("child", os.waitpid(child, 0)[1], "parent", pipeline.submit((x, 1)).result().equal(x.tanh()))

impatient = torch_cleave.Pipeline(split, timeout=0.3)
print(impatient.submit((x, 10**12)).exception())

try:
    with torch_cleave.Pipeline(split, timeout=1e6) as pipeline:
        future = pipeline.submit((x, 10**12))
        time.sleep(0.2)
        raise KeyboardInterrupt
except KeyboardInterrupt:
    print(future.exception(), flush=True)
os._exit(0)
"""


class Endless(nn.Module):
    def forward(self, x, trips: int):
        for _ in range(trips):
            x = torch.tanh(x)
        return x


def test_a_fork_a_stage_that_never_ends_and_ctrl_c_leave_no_one_waiting(tmp_path):
    split = torch_cleave.split(torchscript.script(Endless()), (torch.ones(2), 1), devices=["cpu"])
    torch_cleave.save(split, tmp_path / "split.pt")
    done = subprocess.run(
        [sys.executable, "-c", STUCK, tmp_path / "split.pt"], capture_output=True, text=True, timeout=120
    )
    for words in ["child 0 parent True", "stage_0 has not ended after", "was cancelled"]:
        assert words in done.stdout, done.stderr


class Collects(nn.Module):
    """One stage makes a list, and stages on two devices then fill it."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        rows: list[torch.Tensor] = []
        marks = [1]
        x = self.first(x)
        for _ in range(x.size(0)):
            x = self.second(self.first(x))
            rows.append(x[:1])
            marks.append(len(rows))
        return torch.cat(rows), marks


@pytest.mark.parametrize("way", ["pipeline", "pass"])
def test_each_call_fills_a_list_of_its_own(way):
    model, x = torchscript.script(Collects().eval()), torch.randn(2, 8)
    layers = (
        ["first", "second"] if way == "pipeline" else ["aten::linear#2", "aten::linear#3"]
    )  # The pass has no paths.
    keys = {"devices": ["sim:0", "sim:1"], "pin": dict(zip(layers, ["sim:0", "sim:1"], strict=True))}
    expected = Collects.forward(model, x)
    if way == "pass":
        with torch_cleave.enabled(**keys, strict=True):
            results = [model(x) for _ in range(5)]
    else:
        with torch_cleave.Pipeline(torch_cleave.split(model, x, **keys)) as pipeline:
            results = [pipeline.submit(x).result() for _ in range(5)]
    assert_close(results, [expected] * 5)
