import itertools
import math
import os
import time
import weakref
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple

import torch
import torch.distributed

from torch_cleave._api import plan_of
from torch_cleave._groups import make_groups
from torch_cleave._modules import Call, runner_of, to_arguments, to_call, wrap
from torch_cleave._ops import Error, call, call_long
from torch_cleave._replies import Replies, RequestFuture


class StageCounters(NamedTuple):
    """One stage on one device, since the pipeline started. `queued` counts the requests that are ready for it now."""

    stage: str
    device: str
    requests: int
    busy_seconds: float
    queued: int
    most_queued: int


class QueueCounters(NamedTuple):
    """The requests that have not started, the batches under way, and how many batches have started, by their rows."""

    waiting: int
    in_flight: int
    batches: dict[int, int]


_NO_INPUTS: Any = object()
_BETWEEN_INTERRUPTS = 0.05  # A wait in C++ does not see Ctrl-C.


def call_of(inputs: Any, more: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
    """One argument by itself is an example, as `split` takes it. With others, it is the first of a plain call."""
    if inputs is _NO_INPUTS:
        return (), keywords
    return ((inputs, *more), keywords) if more or keywords else to_call(inputs)


class Pipeline:
    """Runs a split module with a worker for each device, so that its stages work on several requests at once.

        with torch_cleave.Pipeline(split) as pipeline:
            futures = [pipeline.submit(x) for x in batches]
        results = [future.result() for future in futures]

    Each request gets what calling the module without gradients, in the order of submission, would give. For a plan with
    several ranks, each process makes one, and only rank 0 submits. Threads may share one.

    Args:
        split: A split module, or the path of one. Under torchrun, "split.pt" means this rank's "split.rankN.pt".
        method: One that the plan splits.
        in_flight: The most requests, or batches, under way. By default up to four a device, if the plan has room.
        micro_batches: Cuts each request into this many along the first dimension. The model must treat rows apart.
        timeout: Seconds after which a silent rank, or a stage that does not end, counts as stalled.
        backend: One of torch.distributed's, such as "nccl", for the tensors on its devices. All else goes by gloo.
        max_batch: Joins waiting requests of like shapes, up to this many rows and no more than the plan holds. 0 stands
            for all that it holds, if the model is proved to treat rows apart.
        max_delay: The seconds for which a request waits for others to join it. On an idle pipeline it does not wait.
        rows_are_independent: Vouches that the model treats rows apart, where Cleave cannot prove it.
    """

    __module__ = "torch_cleave"

    def __new__(cls, split: object = None, **_: object) -> "Pipeline":
        if runner_of(split) is None:
            return super().__new__(cls)
        from torch_cleave._dispatch.pipeline import DispatchedPipeline  # It is a subclass.

        return super().__new__(DispatchedPipeline)

    def __init__(
        self,
        split: torch.nn.Module | str | os.PathLike[str],
        *,
        method: str = "forward",
        in_flight: int | None = None,
        micro_batches: int = 1,
        timeout: float = 120,
        backend: str | None = None,
        max_batch: int = 1,
        max_delay: float = 0,
        rows_are_independent: bool = False,
    ) -> None:
        if isinstance(split, str | os.PathLike):
            split = wrap(call_long("_load_with_stages", call("_own_file", os.fspath(split))))
        if not isinstance(split, torch.jit.ScriptModule):
            raise Error(f"expected a split module or its path, and got {type(split).__name__}\n  split it first")
        groups = make_groups(plan_of(split) if backend else None, backend, timeout)
        self._groups = [group for group in groups if group is not None]
        names = ["" if group is None else group.group_name for group in groups]
        options = (
            method,
            in_flight,
            micro_batches,
            float(timeout),
            names,
            max_batch,
            float(max_delay),
            rows_are_independent,
        )
        handle, rank, in_flight, max_batch, self._has_state = call_long("_open_pipeline", split._c, *options)
        self.module: torch.jit.ScriptModule = split
        self.rank: int = rank
        self.in_flight: int = in_flight
        self.max_batch: int = max_batch
        self._method = method
        self._tickets = itertools.count()
        self._replies = Replies(handle)
        weakref.finalize(self, self._replies.close_quietly)

    def submit(
        self, inputs: Any = _NO_INPUTS, *more: Any, deadline: float | None = None, **keywords: Any
    ) -> RequestFuture:
        """Blocks while the pipeline is full. The future gets the result, or the model's own exception.

        Args:
            inputs: The first argument. By itself, it may also be a tuple of arguments or a dict of keywords.
            *more: The other arguments. None of them must change until the request is done.
            deadline: The seconds from now after which the request is given up, with a TimeoutError.
            **keywords: Arguments by name.
        """
        request, start = call_of(inputs, more, keywords), time.monotonic()
        while True:
            left = None if deadline is None else deadline - (time.monotonic() - start)
            if future := self._submit(request, left, _BETWEEN_INTERRUPTS):
                return future

    def try_submit(
        self, inputs: Any = _NO_INPUTS, *more: Any, deadline: float | None = None, **keywords: Any
    ) -> RequestFuture | None:
        """The same, but returns None in place of blocking."""
        return self._submit(call_of(inputs, more, keywords), deadline, 0)

    def _submit(self, request: Call, seconds_left: float | None, patience: float) -> RequestFuture | None:
        replies, ticket = self._replies, next(self._tickets)
        if replies.is_forked():
            raise Error("the pipeline was made before this process was forked\n  make a new one here")
        if seconds_left is not None and math.isnan(seconds_left):
            raise Error("the deadline is NaN\n  give seconds from now")
        arguments = to_arguments(self.module, self._method, self._as_example(*request))
        future = replies.futures[ticket] = RequestFuture(partial(replies.give_up, ticket))
        if self._has_state:  # It starts at once, and must then run to its end.
            future.set_running_or_notify_cancel()
        is_taken = False
        try:
            is_taken = call("_submit", replies.handle, ticket, arguments, seconds_left, patience)
        finally:
            if not is_taken:
                replies.futures.pop(ticket, None)
        return future if is_taken else None

    def _as_example(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not keywords:
            return arguments
        names = [each.name for each in self.module._c._get_method(self._method).schema.arguments[1:]]
        if len(arguments) > len(names) or keywords.keys() & names[: len(arguments)]:
            raise Error(f"{self._method} got an argument twice, or too many\n  it takes: {', '.join(names)}")
        return dict(zip(names, arguments, strict=False)) | keywords

    def counters(self) -> list[StageCounters]:
        """For the stages of this rank."""
        return [StageCounters(*row) for row in self._replies.ask("_counters")]

    def queue_counters(self) -> QueueCounters:
        waiting, in_flight, rows, counts = self._replies.ask("_queue_counters")
        return QueueCounters(waiting, in_flight, dict(zip(rows, counts, strict=True)))

    def trace(self) -> str:
        """For Perfetto: the predicted schedule, and when this rank's stages ran for the latest requests."""
        return str(self._replies.ask("_trace"))

    def close(self) -> None:
        """Waits for the requests under way, or on another rank for rank 0 to close. Raises after a fatal error."""
        if self._replies.is_forked():
            return
        try:
            if not self._replies.last:
                call_long("_close_pipeline", self._replies.handle, False)
        finally:
            self._replies.end()
        while self._groups and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group(self._groups.pop())

    def cancel(self) -> None:
        """Closes it at once. The requests under way get an error."""
        self._replies.end()

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self.cancel()
