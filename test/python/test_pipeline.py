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
