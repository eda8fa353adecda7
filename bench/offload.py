"""Times a model whose weights are four times its device's memory, streamed by Cleave and offloaded by accelerate."""

import copy
import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch_cleave
import torchscript
from gpu import models
from gpu.allocator import Allocator
from timing import median_ratio, turns_of
from torch import Tensor, nn

Subject = tuple[nn.Module, tuple[Tensor, ...]]

HEADER = (
    "| model | copies over work | ms | over the limit | over the plan's bound | accelerate over Cleave |\n"
    + "| --- " * 6
    + "|"
)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = x + super().forward(x)  # type: ignore[no-untyped-call]
        return result


def even_cnn() -> Subject:
    """The body of EDSR, a super-resolution network: 32 blocks of two convolutions, all of one size."""
    blocks = [
        Residual(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(), nn.Conv2d(256, 256, 3, padding=1)) for _ in range(32)
    ]
    return nn.Sequential(nn.Conv2d(3, 256, 3, padding=1), *blocks).eval(), (torch.randn(1, 3, 20, 20),)


def uneven() -> Subject:
    """Blocks whose weights take from 0.5 to 32 MiB, in no order."""
    widths = [64, 2048, 128, 512, 4096, 64, 256, 1024] * 4
    blocks = [Residual(nn.Linear(1024, width), nn.GELU(), nn.Linear(width, 1024)) for width in widths]
    return nn.Sequential(*blocks).eval(), (torch.randn(192, 1024),)


MODELS: dict[str, Callable[[], Subject]] = {
    "even CNN": even_cnn,
    "ResNet-50": lambda: models.make("resnet-50", 1),
    "transformer": lambda: models.make("vit-base", 1),
    "uneven": uneven,
}


def offloaded_by_accelerate(model: nn.Module, example: Sequence[Tensor], device: str, cap: int) -> Callable[[], Any]:
    """As many of the first layers stay on the device as fit under the cap, as in the maps that accelerate infers."""
    import accelerate

    logging.getLogger("accelerate").setLevel(logging.ERROR)  # It warns of each offload.
    owners = list(dict.fromkeys(name.rpartition(".")[0] for name in model.state_dict()))
    layers = [name for name in owners if not any(name.startswith(f"{outer}.") for outer in owners)]

    def dispatched(resident: int) -> Callable[[], Any]:
        device_map = dict.fromkeys(layers[:resident], device) | dict.fromkeys(layers[resident:], "cpu")
        own = accelerate.dispatch_model(copy.deepcopy(model), device_map, main_device=device)
        return lambda: own(*(each.to(device) for each in example)).cpu()

    allocator = Allocator(device)
    before = allocator.start_over()[0]
    dispatched(1)()
    room = cap - (allocator.peaks()[0] - before)
    sizes = [sum(each.nbytes for each in model.get_submodule(name).state_dict().values()) for name in layers]
    return dispatched(max(count for count in range(1, len(layers)) if sum(sizes[1:count]) <= max(room, 0)))


def on_link(call: Callable[[], Any], device: str, bandwidth: float | None) -> Callable[[], Any]:
    """Gives a simulated device that bandwidth for the call."""

    sim = Allocator(device).sim
    if sim is None:
        return call

    def timed() -> Any:
        sim.set_link(bandwidth)
        result = call()
        sim.set_link(None)
        return result

    return timed


def compare(name: str, device: str, ratios: Sequence[float], turns: int = 9) -> Iterator[dict[str, Any]]:
    """Each ratio is the time of the copies over that of the work.

    A simulated device gets the link for it. A GPU's link is what it is, so there the batch changes the work instead, as
    far as the activations fit.
    """
    torch.manual_seed(0)
    model, single = MODELS[name]()
    weights = sum(each.nbytes for each in model.state_dict().values())
    capped: torch_cleave.Device = {"device": device, "memory": weights // 4, "reserve": 0, "segments": False}
    keys: dict[str, Any] = {"devices": [capped, "cpu"], "overflow": "stream"}
    traced = torchscript.trace(model, single, check_trace=False)
    whole = torch_cleave.split(traced, single, devices=[device])

    def work_on(example: Sequence[Tensor]) -> float:
        return statistics.median(turns_of([partial(whole, *example)], min(turns, 3), 0, warm_ups=min(turns, 3))[0])

    example, work = single, work_on(single)
    for ratio in sorted(ratios, reverse=True):
        bandwidth = 0.75 * weights / (ratio * work) if device.startswith("sim") else measured_bandwidth(device)
        while 1.4 * ratio * work < 0.75 * weights / bandwidth:
            larger = tuple(torch.cat([each, each]) for each in example)
            if torch_cleave.plan(traced, larger, devices=[f"{device}=1TiB"]).devices[0]["peak_bytes"] > 1.12 * weights:
                break
            example, work = larger, work_on(larger)
        profile = torch_cleave.profile(traced, example, devices=[device, "cpu"])
        if device.startswith("sim"):  # More than three quarters are streamed, as the activations need room too.
            first = torch_cleave.plan(traced, example, profile=profile, links=[{"bandwidth": bandwidth}], **keys)
            bandwidth = first.devices[0]["streamed_bytes"] / (ratio * work)
        split = torch_cleave.split(traced, example, profile=profile, links=[{"bandwidth": bandwidth}], **keys)
        plan = torch_cleave.plan_of(split)
        assert plan is not None
        torch.testing.assert_close(split(*example), whole(*example), rtol=0, atol=0)
        peer = offloaded_by_accelerate(model, example, device, weights // 4)
        calls: list[Callable[[], object]] = [
            partial(whole, *example),
            *(on_link(each, device, bandwidth) for each in (partial(split, *example), peer)),
        ]
        alone, own, theirs = turns_of(calls, turns, 0.2, warm_ups=min(turns, 2))
        copying = plan.devices[0]["streamed_bytes"] / bandwidth
        yield {
            "model": name,
            "copies_over_work": copying / statistics.median(alone),
            "seconds": statistics.median(own),
            "over_limit": median_ratio(own, [max(each, copying) for each in alone]),
            "over_bound": statistics.median(own) / plan.objective["lower_bound"],
            "accelerate_over_cleave": median_ratio(theirs, own),
        }


def measured_bandwidth(device: str) -> float:
    """From pinned memory, which is the most that the link gives."""
    source = torch.empty(2**26, dtype=torch.uint8, pin_memory=True)
    return source.nbytes / min(turns_of([lambda: source.to(device)], 5, 0)[0])


def row(figures: dict[str, Any]) -> str:
    ratios = " | ".join(f"{figures[key]:.2f}" for key in ("over_limit", "over_bound", "accelerate_over_cleave"))
    return f"| {figures['model']} | {figures['copies_over_work']:.2f} | {1e3 * figures['seconds']:.1f} | {ratios} |"
