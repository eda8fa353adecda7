"""Runs the calls of a dispatched model, and adds graphs and splits for those that it has none for."""

import inspect
import operator
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torch_cleave._dispatch.calls import ModuleCall, by_keyword
from torch_cleave._dispatch.gate import GATE
from torch_cleave._dispatch.graphs import ANY_MODE, Graph, Graphs, Split
from torch_cleave._dispatch.planning import planner_arguments
from torch_cleave._dispatch.shards import Shards
from torch_cleave._dispatch.snapshot import Snapshot
from torch_cleave._dispatch.text import (
    Conventions,
    Extent,
    cache_in,
    has_growing_cache,
    joined,
    piece_of,
    without_cache,
)
from torch_cleave._exported import Serialized, import_programs
from torch_cleave._ops import Error, call_long
from torch_cleave._plan import Plan

# The keys of a config that still mean something once the weights are placed.
_LATER_KEYS = (
    "devices",
    "max_memory",
    "objective",
    "overflow",
    "shard",
    "move_random_ops",
    "require_full_support",
    "in_flight",
    "links",
    "donate",
)


def sizes_of(call: ModuleCall, extent: Extent) -> tuple[int, ...]:
    """What a call's memory grows with. For a cache of tokens, that is its length once the call is over."""
    grows = has_growing_cache(call)
    tensors = [*call.leaves.tensors, *(() if grows else call.leaves.cache.values())]
    return extent.total if grows else 0, *(size for tensor in tensors for size in tensor.shape)


class _DoesNotFit(Error):
    """A call has no room beside the weights and the cache. Nothing of it has run."""


class Runner:
    """One for each dispatched model.

    Attributes:
        limits: The plan's.
        strict_limits: Those past which a call is refused. Past another, it runs if it fits.
    """

    def __init__(
        self,
        graphs: Graphs,
        conventions: Conventions,
        plan: Plan,
        config: Mapping[str, Any],
        limits: Mapping[str, int],
        strict_limits: Mapping[str, int],
        shards: Shards,
    ) -> None:
        self._shards = shards
        self.graphs, self.conventions, self.plan = graphs, conventions, plan
        self.limits, self.strict_limits = limits, strict_limits
        self._config = {key: config[key] for key in _LATER_KEYS if key in config}
        self.in_flight: int = config.get("in_flight", 1)
        self._signature = inspect.signature(graphs.model.forward)
        self._pieces: dict[object, int] = {}
        self._snapshot = Snapshot(graphs.model)
        self._devices = threading.Lock()  # The plan has room for the activations of one call.

    def watch_model(self) -> None:
        """Takes the model as it is now for the one that the graphs are of."""
        self._snapshot = Snapshot(self.graphs.model)

    def forget_graphs(self) -> None:
        self.graphs.all = []
        self.watch_model()

    def check_limits(self, batch: int, length: int) -> None:
        for name, own, what in (("max_batch", batch, "rows, beams included"), ("max_length", length, "tokens")):
            if own > self.strict_limits.get(name, own):
                raise Error(
                    f"the call needs {own} {what}, and {name} is {self.strict_limits[name]}\n"
                    f"  make the call smaller, or dispatch the model with a larger {name}"
                )

    def to_call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ModuleCall, Extent]:
        if torch._C._is_any_autocast_enabled():
            raise Error(
                "a dispatched model cannot run under autocast\n  convert the model's dtype before you dispatch it"
            )
        call = ModuleCall(path, args, kwargs, () if path else self.graphs.cache)
        extent = self.conventions.extent_of(call)
        self.check_limits(extent.batch, max(extent.total, extent.source))
        return call, extent

    def run(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with GATE.shared():
            call, extent = self.to_call(path, args, kwargs)
            if path or args or not extent.new or not self.conventions.can_go_in_pieces(self.graphs.model, kwargs):
                return self._run_whole(call, extent)
            del call  # It holds the cache's tensors, which the first piece must be able to free.
            return self._run_in_pieces(kwargs, extent)

    def _run_in_pieces(self, given: dict[str, Any], extent: Extent) -> Any:
        model: Any = self.graphs.model
        cache = cache_in(given)
        keeps_cache = cache is not None or without_cache(given).get("use_cache", model.config.use_cache)
        cache = self.conventions.new_cache(model) if cache is None else cache
        self.conventions.start_cache(cache, extent.batch)
        _, kwargs = by_keyword(self._signature, (), self.conventions.as_planned(given, cache, extent))
        # The plan's pieces are for the last token's logits. A call for all tokens' goes whole, or in pieces that fit.
        usual = self.limits["max_piece"] if kwargs.get("logits_to_keep") else extent.new
        kind = extent.batch, kwargs.get("logits_to_keep"), kwargs.get("output_hidden_states")
        outputs, start = [], 0
        while start < extent.new:
            end = min(start + self._pieces.get(kind, usual), extent.new)
            try:
                outputs.append(self._run_whole(*self.to_call("", (), piece_of(kwargs, extent, start, end))))
                start = end
            except _DoesNotFit:
                if end - start <= 2:
                    raise
                self._pieces[kind] = max((end - start) // 4, 2)
        output = joined(outputs, kwargs)
        return output if keeps_cache else type(output)(**without_cache(output))

    def _run_whole(self, call: ModuleCall, extent: Extent) -> Any:
        graph, split = self.prepare(call, extent)
        tensors, numbers, _ = call.graph_arguments()
        native = torch.classes.cleave._GraphCall(tensors, numbers, call.leaves.cache)
        if self._config.get("donate"):
            for path in call.leaves.owners.keys() - graph.kept:
                owner, key = call.leaves.owners[path]
                owner[key] = None
                del call.leaves.cache[path]
        try:
            with self._devices:
                returned = native.run(split.module, split.method)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            raise torch.OutOfMemoryError(
                f"{str(error).strip().splitlines()[-1]}\n"
                "  the plan has room for few caches, and each output that you keep may hold one\n"
                "  delete earlier outputs, pass use_cache=False, or dispatch the model with a larger in_flight"
            ) from None
        return graph.finish(call, tensors, returned)

    def prepare(self, call: ModuleCall, extent: Extent) -> tuple[Graph, Split]:
        """The graph for a call, and a split of it that has room for the call. It makes them if they are missing."""
        sizes = sizes_of(call, extent)
        is_current = self._snapshot.is_current() and self._shards.are_current()
        graph = self.graphs.find(call) if is_current else None
        if graph and (split := graph.split_for(sizes)):
            return graph, split
        with GATE.alone():
            self._shards.refresh()
            if not self._snapshot.is_current():
                self.forget_graphs()
            graph = self.graphs.find_or_capture(call)
            if not self._snapshot.is_current():  # It writes to a parameter, which is now a copy.
                self.forget_graphs()
                self.graphs.all = [graph]
            if (split := graph.split_for(sizes)) is None:
                split = self._split(graph, call, extent)
                graph.add_split(split)
            return graph, split

    def _split(self, graph: Graph, call: ModuleCall, extent: Extent) -> Split:
        """Splits a graph for the largest of some calls like this one that fits, so that it seldom has to again."""
        own, candidates = sizes_of(call, extent), []
        for larger in (self.conventions.resized(call, each) for each in self._larger(call, extent)):
            sizes = sizes_of(larger, self.conventions.extent_of(larger))
            if graph.takes(larger) and all(map(operator.le, own, sizes)):
                candidates.append((larger, sizes))
        candidates.append((call, own))
        best, why_not = None, ""
        too_large, fitting, at = -1, len(candidates), 0  # A bisection that first tries both ends.
        while too_large < at < fitting:
            module, why_not = self.split_in_place(
                {"forward": graph.program}, {"forward": candidates[at][0].as_example()}
            )
            if module is None:
                too_large = at
            else:
                best, fitting = Split(module, "forward", candidates[at][1]), at
            at = len(candidates) - 1 if best is None else (too_large + fitting) // 2
        if best is None:
            raise _DoesNotFit(
                f"the call does not fit beside the model's weights and cache: {why_not.splitlines()[0]}\n"
                "  make it smaller, or dispatch the model with such a call as the example, or with a larger max_batch"
            )
        return best

    def _larger(self, call: ModuleCall, own: Extent) -> Iterator[Extent]:
        """Sizes from the limits down towards the call's own."""
        batch = own.batch if own.batch == 1 else max(own.batch, self.limits.get("max_batch", 0))
        length = self.limits.get("max_length", 0)
        grows = has_growing_cache(call)
        is_start_of_decoder = not grows and any(name.startswith("decoder_") for name in call.kwargs)
        total = own.total if is_start_of_decoder or not own.new else length
        new = own.new if own.new == 1 else max(own.new, self.limits.get("max_piece", 0))
        larger = Extent(batch, new if grows or own.new == 1 else total, total, length if own.source else 0)
        if grows and larger.new > own.new:
            yield larger
            larger = larger._replace(batch=own.batch, new=own.new)
        while larger != own:
            yield larger._replace(total=larger.total if grows else larger.new)
            larger = Extent(*((each + least) // 2 for each, least in zip(larger, own, strict=True)))

    def split_in_place(
        self, programs: Mapping[str, Serialized], examples: Mapping[str, Any], **keys: Any
    ) -> tuple[Any, str]:
        """A split over the weights where they are, or else None and why it does not fit."""
        self._shards.refresh()
        arguments = planner_arguments(import_programs(programs, ANY_MODE), examples, {**self._config, **keys})
        module, why_not = call_long("_try_split_in_place", *arguments, self.plan.to_json(), self._shards.as_argument())
        return module, why_not
