"""Runs the calls of a dispatched model, and adds graphs and splits for those that it has none for."""

import itertools
import operator
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torch_cleave._dispatch.calls import ModuleCall
from torch_cleave._dispatch.gate import GATE
from torch_cleave._dispatch.graphs import ANY_MODE, Graph, Graphs, Split
from torch_cleave._dispatch.planning import planner_arguments
from torch_cleave._dispatch.text import CACHE, Conventions, Extent, has_growing_cache, joined, piece_of
from torch_cleave._exported import Serialized, import_programs
from torch_cleave._ops import Error, call_long
from torch_cleave._plan import Plan

# The keys of a config that still mean something once the weights are placed.
_LATER_KEYS = (
    "devices",
    "max_memory",
    "objective",
    "move_random_ops",
    "require_full_support",
    "in_flight",
    "links",
    "donate",
)
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


def sizes_of(call: ModuleCall, extent: Extent) -> tuple[int, ...]:
    """What a call's memory grows with. For a cache of tokens, that is its length once the call is over."""
    tensors = [*call.leaves.tensors, *(() if has_growing_cache(call) else call.leaves.cache.values())]
    return extent.total, *(size for tensor in tensors for size in tensor.shape)


class _Snapshot:
    """All that a graph takes from the model's Python objects: modes, settings, hooks, and which weights they have."""

    def __init__(self, model: torch.nn.Module) -> None:
        states = [vars(module) for module in model.modules()]
        configs = {
            id(state["config"]): vars(state["config"]) for state in states if hasattr(state.get("config"), "__dict__")
        }
        dicts = [*states, *(state[name] for state in states for name in _TABLES), *configs.values()]
        self._views = [each.values() for each in dicts]  # They follow their dicts.
        self._values = self._read()

    def _read(self) -> list[object]:
        return list(itertools.chain.from_iterable(filter(None, self._views)))

    def is_current(self) -> bool:
        values = self._read()
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))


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
    ) -> None:
        self.graphs, self.conventions, self.plan = graphs, conventions, plan
        self.limits, self.strict_limits = limits, strict_limits
        self._config = {key: config[key] for key in _LATER_KEYS if key in config}
        self.in_flight: int = config.get("in_flight", 1)
        self._snapshot: _Snapshot | None = None
        self._devices = threading.Lock()  # The plan has room for the activations of one call.

    def watch_model(self) -> None:
        """From now on, a change to the model drops the graphs."""
        self._snapshot = _Snapshot(self.graphs.model)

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
            if path or not self.conventions.can_go_in_pieces(kwargs):
                return self._run_whole(call, extent)
            if not has_growing_cache(call):
                self.conventions.start_cache(kwargs[CACHE], extent.batch)
            elif extent.new <= self.limits["max_piece"]:
                return self._run_whole(call, extent)
            del call  # It holds the cache's tensors, which the first piece must be able to free.
            most = self.limits["max_piece"]
            pieces = (piece_of(kwargs, extent, at, min(at + most, extent.new)) for at in range(0, extent.new, most))
            return joined([self._run_whole(*self.to_call(path, args, piece)) for piece in pieces], kwargs)

    def _run_whole(self, call: ModuleCall, extent: Extent) -> Any:
        graph, split = self.prepare(call, extent)
        tensors, numbers, _ = call.graph_arguments()
        native = torch.classes.cleave._GraphCall(tensors, numbers, call.leaves.cache)
        if self._config.get("donate"):
            for path in call.leaves.owners.keys() - graph.kept:
                owner, key = call.leaves.owners[path]
                owner[key] = None
                del call.leaves.cache[path]
        with self._devices:
            returned = native.run(split.module, split.method)
        return graph.finish(call, tensors, returned)

    def prepare(self, call: ModuleCall, extent: Extent) -> tuple[Graph, Split]:
        """The graph for a call, and a split of it that has room for the call. It makes them if they are missing."""
        sizes = sizes_of(call, extent)
        is_current = self._snapshot is not None and self._snapshot.is_current()
        graph = self.graphs.find(call) if is_current else None
        if graph and (split := graph.split_for(sizes)):
            return graph, split
        with GATE.alone():
            if self._snapshot is None or not self._snapshot.is_current():
                self.forget_graphs()
            graph = self.graphs.find_or_capture(call)
            if (split := graph.split_for(sizes)) is None:
                split = self._split(graph, call, extent)
                graph.add_split(split)
            return graph, split

    def _split(self, graph: Graph, call: ModuleCall, extent: Extent) -> Split:
        """Splits a graph for the largest of some calls like this one that fits, so that it seldom has to again."""
        why_not = ""
        for larger in (*(self.conventions.resized(call, each) for each in self._larger(call, extent)), call):
            sizes = sizes_of(larger, self.conventions.extent_of(larger))
            if graph.takes(larger) and all(map(operator.le, sizes_of(call, extent), sizes)):
                module, why_not = self.split_in_place({"forward": graph.program}, {"forward": larger.as_example()})
                if module is not None:
                    return Split(module, "forward", sizes)
        raise Error(
            f"the call does not fit beside the model's weights and cache: {why_not.splitlines()[0]}\n"
            "  make it smaller, or dispatch the model with a smaller max_length, or with it as the example"
        )

    def _larger(self, call: ModuleCall, own: Extent) -> Iterator[Extent]:
        """Sizes from the limits down towards the call's own."""
        batch = own.batch if own.batch == 1 else max(own.batch, self.limits.get("max_batch", 0))
        length = self.limits.get("max_length", 0)
        grows = has_growing_cache(call)
        is_start_of_decoder = not grows and any(name.startswith("decoder_") for name in call.kwargs)
        total = own.total if is_start_of_decoder or not own.new else length
        new = own.new if own.new == 1 else max(own.new, self.limits.get("max_piece", 0))
        larger = Extent(batch, new if grows or own.new == 1 else total, total, length if own.source else 0)
        while larger != own:
            yield larger._replace(total=larger.total if grows else larger.new)
            larger = Extent(*((each + least) // 2 for each, least in zip(larger, own, strict=True)))

    def split_in_place(self, programs: Mapping[str, Serialized], examples: Mapping[str, Any]) -> tuple[Any, str]:
        """A split over the weights where they are, or else None and why it does not fit."""
        arguments = planner_arguments(import_programs(programs, ANY_MODE), examples, self._config)
        module, why_not = call_long("_try_split_in_place", *arguments, self.plan.to_json())
        return module, why_not
