"""The process groups that carry a pipeline's tensors between ranks."""

import datetime
import itertools
from typing import Any

import torch
import torch.distributed

from torch_cleave._ops import Error
from torch_cleave._plan import Plan


def _sending_pairs(plan: Plan) -> set[tuple[int, int]]:
    """Each rank that sends tensors, with each rank that it sends them to. The caller is on rank 0."""
    rank_of_device = {device["name"]: device["rank"] for device in plan.devices}
    rank_of = {stage["name"]: rank_of_device[stage["device"]] for stage in plan.stages}
    pairs = {(rank_of.get(each["from"], 0), rank_of.get(each["to"], 0)) for each in plan.transfers}
    return {(sender, receiver) for sender, receiver in pairs if sender != receiver}


def _bound_device(plan: Plan, backend: str, rank: int) -> torch.device | None:
    """The rank's first accelerator that the backend serves. Left to itself, NCCL would choose one by LOCAL_RANK."""
    served = torch.distributed.Backend.backend_capability.get(backend, []) if backend != "gloo" else []
    own = (torch.device(device["device"]) for device in plan.devices if device["rank"] == rank)
    return next((device for device in own if device.type in served and device.type != "cpu"), None)


def make_groups(plan: Plan | None, backend: str | None, timeout: float) -> list[Any]:
    """A group or None for each sender and each receiver, in the order that `PipelineOptions` takes them in.

    A group has one queue, and only one thread at a time may use it. So each pair of ranks gets one for each direction.
    """
    if backend is None:
        return []
    if not torch.distributed.is_backend_available(backend):
        raise Error(f"this torch has no backend {backend!r}\n  leave it out, and tensors go by gloo through the host")
    ranks = 1 + max(device["rank"] for device in plan.devices) if plan else 1
    if plan is None or ranks == 1:
        return []
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    if getattr(torch.distributed.group.WORLD, "bound_device_id", None) is not None:
        raise Error("the default process group has a device_id, so all ranks would share one queue\n  leave that out")
    if torch.distributed.get_world_size() != ranks:
        return []  # The pipeline says what is wrong when the ranks meet.
    # NCCL's own timeout ends the process, so the pipeline's must come first.
    limit = datetime.timedelta(seconds=min(2 * abs(timeout), 1e8) + 600)
    rank, sending = torch.distributed.get_rank(), _sending_pairs(plan)
    groups: list[Any] = []
    for pair in itertools.product(range(ranks), repeat=2):
        devices = {each: _bound_device(plan, backend, each) for each in pair}
        group = None
        if pair in sending and (backend == "gloo" or all(devices.values())):  # Every rank must make every group.
            group = torch.distributed.new_group(sorted(pair), limit, backend, device_id=devices.get(rank))
        groups.append(group if rank in pair else None)
    return groups
