"""The simulated devices' streams, and a pipeline on them. The work is slow, so that a missing wait shows."""

import time

import pytest
import torch
import torch_cleave
import torchscript
from torch import nn
from torch.testing import assert_close
from torch_cleave import sim

SIZE = 384
EYE = torch.eye(SIZE)


def inputs(count):
    return [torch.randn(SIZE, SIZE) for _ in range(count)]


def arriving_late(tensor, device):
    """A tensor whose elements get to the device only after twice the link's latency."""
    late = torch.zeros_like(tensor, device=device)
    return late.copy_(-tensor, non_blocking=True).copy_(tensor, non_blocking=True)


def test_a_copy_on_another_stream_returns_at_once_and_an_event_orders_its_reader():
    x, side, event = torch.randn(8), torch.Stream("sim:0"), torch.Event("sim:0")
    target = torch.zeros(8, device="sim:0")
    sim.set_link(1e9, latency=1.0)
    with side:
        target.copy_(x, non_blocking=True)
        event.record()
    assert not event.query() and not side.query() and target.abs().sum().item() == 0
    event.wait()
    assert_close(target.sum().item(), x.sum().item())
    assert event.query()


def test_a_link_takes_time_and_no_core():
    x = torch.ones(2**18)
    sim.set_link(bandwidth=2**20 / 0.2, latency=0.1)
    start, cpu = time.monotonic(), time.thread_time()
    assert x.to("sim:0").device.index == 0
    assert time.monotonic() - start >= 0.3 > 2 * (time.thread_time() - cpu)
    with pytest.raises(torch_cleave.Error, match="bandwidth in bytes a second"):
        sim.set_link(0)


def test_cuda_mode_takes_memory_in_segments():
    sim.set_mode("cuda")
    sim.set_memory(0, "42MiB")
    held = [torch.empty(8 * 2**20, dtype=torch.uint8, device="sim:0") for _ in range(4)]
    held.append(torch.empty(1, device="sim:0"))
    assert sim.allocated_bytes(0) == 32 * 2**20 + 512
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(5 * 2**20, dtype=torch.uint8, device="sim:0")
    del held[:2]  # Their segment goes back, to make room for another size.
    assert torch.empty(19 * 2**20, dtype=torch.uint8, device="sim:0").numel() > 0


def test_an_error_in_a_kernel_ruins_the_device_in_cuda_mode():
    sim.set_mode("cuda")
    table = torch.ones(4, 4, device="sim:0")
    with pytest.raises(RuntimeError, match="must match the size"):
        table + table[:3]
    assert table.sum().item() == 16
    nn.functional.embedding(torch.tensor([9], device="sim:0"), table)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"device-side assert.*out of range"):
            table.sum().item()
    assert torch.ones(2, device="sim:1").sum().item() == 2


class Product(nn.Module):
    """Gives back its input, slowly."""

    def __init__(self):
        super().__init__()
        self.register_buffer("eye", EYE.clone())

    def forward(self, x):
        return x @ self.eye @ self.eye


def pipeline_over(*devices, example=EYE, **options):
    """A pipeline of one Product for each device. The devices are put in CUDA mode."""
    sim.set_mode("cuda")
    model = torchscript.script(nn.Sequential(*(Product() for _ in devices)))
    pin = {str(index): device for index, device in enumerate(devices)}
    split = torch_cleave.split(model, example, devices=sorted(set(devices)), pin=pin)
    return torch_cleave.Pipeline(split, **options)


def check_gives_back(pipeline, batches, send=lambda x: x):
    with pipeline:
        futures = [pipeline.submit(send(x)) for x in batches]
        assert_close([future.result().cpu() for future in futures], batches)


def test_a_stage_waits_for_the_one_before_and_the_exit_for_the_last():
    check_gives_back(pipeline_over("sim:0", "sim:1", "sim:0"), inputs(12))


class Repeated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Product(), Product()

    def forward(self, x):
        for _ in range(x.dim()):
            x = self.second(self.first(x))
        return x


@pytest.mark.parametrize("mode", ["plain", "cuda"])
def test_the_stages_of_a_loop_wait_for_each_other_and_keep_to_the_plans_memory(mode):
    sim.set_mode(mode)
    pin = {"first": "sim:0", "second": "sim:1"}
    model = torchscript.script(Repeated())
    plan = torch_cleave.plan(model, EYE, devices=["sim:0", "sim:1"], pin=pin, in_flight=3)
    pipeline = torch_cleave.Pipeline(torch_cleave.apply(model, plan), in_flight=3)
    sim.reset_peaks()
    check_gives_back(pipeline, inputs(9))
    assert all(0 < sim.peak_bytes(index) <= plan.devices[index]["peak_bytes"] for index in range(2))


def test_memory_is_not_used_again_while_another_stream_reads_it():
    pipeline = pipeline_over("sim:0", "sim:1", in_flight=6)
    check_gives_back(pipeline, inputs(6), lambda x: x.to("sim:0"))


@pytest.mark.parametrize("device", ["sim:0", "sim:2"])
def test_a_request_waits_for_the_callers_work_and_the_caller_for_its_result(device):
    pipeline = pipeline_over("sim:0", "sim:1")
    sim.set_link(1e12, latency=0.05)
    with torch.Stream(device):
        check_gives_back(pipeline, inputs(3), lambda x: arriving_late(x, device))


def test_micro_batches_are_joined_before_the_caller_gets_them():
    pipeline, x, own = pipeline_over("sim:0", micro_batches=2), torch.randn(SIZE, SIZE), torch.Stream("sim:0")
    with own:
        on_device = x.to("sim:0")
        pipeline.submit(on_device * 2).result()
    sim.set_link(1e12, latency=0.2)
    arriving_late(x, "sim:0")  # It holds up the default stream, on which the parts are joined.
    with pipeline, own:
        assert (pipeline.submit(on_device).result() - on_device).abs().max().item() < 1e-4


def test_a_pipeline_starts_after_the_work_on_its_weights():
    sim.set_mode("cuda")
    split = torch_cleave.split(torchscript.script(Product()), EYE, devices=["sim:0"])
    on_device = EYE.to("sim:0")
    sim.set_link(1e12, latency=0.3)
    split.eye.copy_(2 * EYE, non_blocking=True)
    with torch_cleave.Pipeline(split) as pipeline, torch.Stream("sim:0"):
        assert_close(pipeline.submit(on_device).result().cpu(), 4 * EYE)


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(SIZE, SIZE))

    def forward(self, x):
        before = torch.relu(self.total)
        self.total.addmm_(x, x + 0 * before)
        return torch.tanh(before * 0 * self.total) + before


def test_a_request_sees_the_state_that_the_one_before_left():
    sim.set_mode("cuda")
    pin = {"": "sim:0", "aten::relu": "sim:1", "aten::tanh": "sim:2", "aten::add#2": "sim:2"}
    split = torch_cleave.split(torchscript.script(Total()), EYE, devices=["sim:0", "sim:1", "sim:2"], pin=pin)
    with torch_cleave.Pipeline(split, in_flight=4) as pipeline:
        futures = [pipeline.submit(EYE) for _ in range(12)]
    assert_close([future.result() for future in futures], [count * EYE for count in range(12)])


def test_a_device_that_has_failed_for_good_ends_the_pipeline():
    sim.set_mode("cuda")
    model, ids = torchscript.script(nn.Embedding(4, 4)), torch.tensor([1])
    pipeline = torch_cleave.Pipeline(torch_cleave.split(model, ids, devices=["sim:0"]))
    assert not isinstance(pipeline.submit(ids.float()).exception(), torch_cleave.Error | None)
    assert_close(pipeline.submit(ids).result(), model(ids))
    with pytest.raises(torch_cleave.Error, match=r"sim:0 has failed for good.*out of range"):
        pipeline.submit(ids * 9).result()
    with pytest.raises(torch_cleave.Error, match="failed for good"):
        pipeline.submit(ids).result()
    with pytest.raises(torch_cleave.Error, match="failed for good"):
        pipeline.close()
