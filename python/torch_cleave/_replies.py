"""The futures of a pipeline's requests, and the thread that completes them."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any

import torch

from torch_cleave._ops import Error, call


class RequestFuture(Future[Any]):
    """A `concurrent.futures.Future` that a coroutine can also await. Cancelling it gives its request up."""

    def __init__(self, give_up: Callable[[], object]) -> None:
        super().__init__()
        self._give_up = give_up

    def cancel(self) -> bool:
        is_cancelled = super().cancel()
        if is_cancelled:
            self._give_up()
        return is_cancelled

    def __await__(self) -> Generator[Any, None, Any]:
        return asyncio.wrap_future(self).__await__()

    def complete(self, outcome: Callable[[], Any]) -> None:
        """Gives it what `outcome` returns or raises, unless it was cancelled."""
        try:
            result, error = outcome(), None
        except Exception as raised:
            result, error = None, raised
        if not (self.running() or self.set_running_or_notify_cancel()):
            return
        if error is None:
            self.set_result(result)
        else:
            self.set_exception(error)


def _refuse() -> None:
    raise Error("the pipeline is closed\n  make a new one")


class Replies:
    """Completes the futures, on a thread of its own. It does not keep its Pipeline alive."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        self._process = os.getpid()
        self.futures: dict[int, RequestFuture] = {}
        self.last: dict[str, Any] = {}  # What the operators that count gave when the pipeline ended.
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._collect, name="cleave replies", daemon=True)
        self._thread.start()

    def is_forked(self) -> bool:
        """A forked child has none of the threads, and may have their locks held for good."""
        return os.getpid() != self._process

    def _collect(self) -> None:
        while (reply := call("_wait_for_reply", self.handle))[0] >= 0:
            ticket, own_error = reply
            # A request has no future if Ctrl-C came just as it was taken.
            self.futures.pop(ticket, RequestFuture(tuple)).complete(lambda: self._take(own_error))  # noqa: B023
        call("_drop_pipeline", self.handle)
        while self.futures:  # A reply that raced with the closing.
            self.futures.popitem()[1].complete(_refuse)

    def _take(self, own_error: str) -> Any:
        try:
            return torch.ops.cleave._take_reply.default(self.handle)
        except Exception as error:
            if not own_error:
                raise
            raise (Error if own_error == "Error" else TimeoutError)(str(error)) from None

    def give_up(self, ticket: int) -> None:
        if not self.is_forked():
            with contextlib.suppress(Error):  # The pipeline has ended, and the request with it.
                call("_cancel_request", self.handle, ticket)

    def ask(self, operator: str) -> Any:
        """Calls an operator that counts, or gives what it last did."""
        try:
            return call(operator, self.handle)
        except Error:
            if operator not in self.last:
                raise
            return self.last[operator]

    def end(self) -> None:
        """Cancels what is left, and waits for the futures."""
        if self.is_forked():
            return
        with self._ending:
            if not self.last:
                call("_close_pipeline", self.handle, True)
                self.last = {each: call(each, self.handle) for each in ("_trace", "_counters", "_queue_counters")}
                call("_end_replies", self.handle)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def close_quietly(self) -> None:
        if self.is_forked():
            return
        with contextlib.suppress(Error):
            call("_close_pipeline", self.handle, False)
        self.end()
