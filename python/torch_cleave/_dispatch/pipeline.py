"""A `Pipeline` of a dispatched model."""

import inspect
import threading
from typing import Any

from torch_cleave._dispatch.calls import by_keyword
from torch_cleave._dispatch.gate import GATE
from torch_cleave._dispatch.graphs import Split
from torch_cleave._dispatch.runner import Runner
from torch_cleave._modules import Call, wrap
from torch_cleave._ops import Error
from torch_cleave._pipeline import Pipeline, QueueCounters, StageCounters
from torch_cleave._replies import RequestFuture


class DispatchedPipeline(Pipeline):
    """Runs the pipeline of one graph at a time. A request for another first waits for those under way."""

    def __init__(
        self, split: Any, *, method: str = "forward", micro_batches: int = 1, max_batch: int = 1, **options: Any
    ) -> None:
        if (
            method != "forward"
            or (micro_batches, max_batch) != (1, 1)
            or split._forward_hooks
            or split._forward_pre_hooks
        ):
            raise Error(
                "a pipeline of a dispatched model runs whole calls of forward, without the model's own hooks\n"
                "  leave out method, micro_batches and max_batch, and remove the hooks"
            )
        inspect.signature(Pipeline.__init__).bind(self, split, **options)
        self._runner: Runner = split._cleave_runner
        self._signature, self._options = inspect.signature(split.forward), options
        self._current: tuple[Split, Pipeline] | None = None
        self._is_closed = False
        self._switching = threading.RLock()
        self.module, self.rank, self.max_batch = split, 0, 1
        self.in_flight = options.get("in_flight") or self._runner.in_flight

    def _submit(self, request: Call, seconds_left: float | None, patience: float) -> RequestFuture | None:
        with GATE.shared():
            call, extent = self._runner.to_call("", *by_keyword(self._signature, *request))
            if call.leaves.cache:
                raise Error("a pipeline would hold on to the cache of a request\n  call the model from several threads")
            graph, split = self._runner.prepare(call, extent)
        arguments = call.graph_arguments()
        with self._switching:
            inner = self._pipeline_of(split)._submit((arguments, {}), seconds_left, patience)
        if inner is None:
            return None
        future = RequestFuture(inner.cancel)
        if inner.running():
            future.set_running_or_notify_cancel()
        inner.add_done_callback(lambda done: future.complete(lambda: graph.finish(call, arguments[0], done.result())))
        return future

    def _pipeline_of(self, split: Split) -> Pipeline:
        if self._is_closed:
            raise Error("the pipeline is closed\n  make a new one")
        if self._current is None or self._current[0] is not split:
            if self._current is not None:
                self._current[1].close()
            self._current = split, Pipeline(wrap(split.module), method=split.method, **self._options)
            self.in_flight = self._current[1].in_flight
        return self._current[1]

    def counters(self) -> list[StageCounters]:
        return self._current[1].counters() if self._current else []

    def queue_counters(self) -> QueueCounters:
        return self._current[1].queue_counters() if self._current else QueueCounters(0, 0, {})

    def trace(self) -> str:
        return self._current[1].trace() if self._current else self._runner.plan.to_trace()

    def close(self) -> None:
        self._is_closed = True
        if self._current:
            self._current[1].close()

    def cancel(self) -> None:
        self._is_closed = True
        if self._current:
            self._current[1].cancel()
