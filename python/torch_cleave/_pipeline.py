import contextlib
import itertools
import os
import threading
import weakref
from concurrent.futures import Future
from types import TracebackType
from typing import Any, NamedTuple

import torch
import torch.distributed

from torch_cleave._api import plan_of
from torch_cleave._groups import make_groups
from torch_cleave._modules import Example, runner_of, to_arguments, wrap
from torch_cleave._ops import Error, call, call_long


class StageCounters(NamedTuple):
    """One stage on one device, since the pipeline started. `queued` counts the requests that are ready for it now."""

    stage: str
    device: str
    requests: int
    busy_seconds: float
    queued: int
    most_queued: int


class _Replies:
    """Completes the futures, on a thread of its own. It does not keep its Pipeline alive."""

    def __init__(self, handle: int, in_flight: int) -> None:
        self.handle = handle
        self._process = os.getpid()
        self.room = threading.Semaphore(in_flight)  # A wait in C++ would not see Ctrl-C.
        self.futures: dict[int, tuple[Future[Any], bool]] = {}  # Each with whether it holds a place.
        self.last_counters: tuple[Any, ...] | None = None
        self.last_trace = ""
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._collect, name="cleave replies", daemon=True)
        self._thread.start()

    def is_forked(self) -> bool:
        """A forked child has none of the threads, and may have their locks held for good."""
        return os.getpid() != self._process

    def _collect(self) -> None:
        while (reply := call("_wait_for_reply", self.handle))[0] >= 0:
            self._complete(*reply)
        call("_drop_pipeline", self.handle)
        while self.futures:  # A reply that raced with the closing.
            self.take(next(iter(self.futures))).set_exception(Error("the pipeline is closed\n  make a new one"))

    def add(self, ticket: int, future: Future[Any]) -> None:
        """Waits for a place, except in a future's callback: only that thread frees places. C++ then waits."""
        self.futures[ticket] = future, self.room.acquire(blocking=threading.current_thread() is not self._thread)

    def take(self, ticket: int) -> Future[Any]:
        future, holds_place = self.futures.pop(ticket, (Future(), False))
        if holds_place:
            self.room.release()
        return future

    def _complete(self, ticket: int, is_own_error: bool) -> None:
        future = self.take(ticket)
        try:
            result = torch.ops.cleave._take_reply.default(self.handle)
        except Exception as error:
            future.set_exception(Error(str(error)) if is_own_error else error)
        else:
            future.set_result(result)

    def end(self) -> None:
        """Cancels what is left, and waits for the futures."""
        if self.is_forked():
            return
        with self._ending:
            if self.last_counters is None:
                call("_close_pipeline", self.handle, True)
                self.last_trace = call("_trace", self.handle)
                self.last_counters = call("_counters", self.handle)
                call("_end_replies", self.handle)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def close_quietly(self) -> None:
        if self.is_forked():
            return
        with contextlib.suppress(Error):
            call("_close_pipeline", self.handle, False)
        self.end()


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
        in_flight: The most requests under way at once. By default two to four a device, if the plan has room.
        micro_batches: Cuts each request into this many along the first dimension. The model must treat rows apart.
        timeout: Seconds after which a silent rank, or a stage that does not end, counts as stalled.
        backend: One of torch.distributed's, such as "nccl", for the tensors on its devices. All else goes by gloo.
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
    ) -> None:
        if isinstance(split, str | os.PathLike):
            split = wrap(call_long("_load_with_stages", call("_own_file", os.fspath(split))))
        if not isinstance(split, torch.jit.ScriptModule):
            raise Error(f"expected a split module or its path, and got {type(split).__name__}\n  split it first")
        groups = make_groups(plan_of(split) if backend else None, backend, timeout)
        self._groups = [group for group in groups if group is not None]
        names = ["" if group is None else group.group_name for group in groups]
        options = (method, in_flight, micro_batches, float(timeout), names)
        handle, rank, in_flight = call_long("_open_pipeline", split._c, *options)
        self.module: torch.jit.ScriptModule = split
        self.rank: int = rank
        self.in_flight: int = in_flight
        self._method = method
        self._tickets = itertools.count()
        self._replies = _Replies(handle, self.in_flight)
        weakref.finalize(self, self._replies.close_quietly)

    def submit(self, inputs: Example) -> Future[Any]:
        """Blocks while `in_flight` requests are under way. The future gets the result, or the model's own exception.

        Args:
            inputs: One tensor, a tuple of arguments, or a dict of keywords. They must not change until it is done.
        """
        if self._replies.is_forked():
            raise Error("the pipeline was made before this process was forked\n  make a new one here")
        arguments = to_arguments(self.module, self._method, inputs)
        replies, ticket, future = self._replies, next(self._tickets), Future[Any]()
        future.set_running_or_notify_cancel()
        replies.add(ticket, future)
        try:
            call("_submit", replies.handle, ticket, arguments)
        except Error:
            replies.take(ticket)
            raise
        return future

    def counters(self) -> list[StageCounters]:
        """For the stages of this rank."""
        try:
            rows = call("_counters", self._replies.handle)
        except Error:
            rows = self._replies.last_counters or ()
        return [StageCounters(*row) for row in rows]

    def trace(self) -> str:
        """For Perfetto: the predicted schedule, and when this rank's stages ran for the latest requests."""
        try:
            return str(call("_trace", self._replies.handle))
        except Error:
            return self._replies.last_trace

    def close(self) -> None:
        """Waits for the requests under way, or on another rank for rank 0 to close. Raises after a fatal error."""
        if self._replies.is_forked():
            return
        try:
            if self._replies.last_counters is None:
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
