"""The graphs that a dispatched model has captured.

Each takes `(tensors, numbers, cache)` and returns `(tensors and numbers, cache)`, whatever its module takes.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.export import Dim, ExportedProgram

from torch_cleave._dispatch.attention import share_repeated_heads
from torch_cleave._dispatch.calls import ModuleCall
from torch_cleave._dispatch.text import join_lengths, lengths_from_zero
from torch_cleave._dispatch.trees import Builder, Flattener, Leaves, Spec, paths_given
from torch_cleave._exported import Modes, Serialized, import_programs, serialize
from torch_cleave._exporter import Exporter

CACHE_KEY = {"cache": 1}  # The config's `cache` for that signature.
ANY_MODE = Modes(False, {})  # A dispatched model captures anew when a mode changes, so its graphs need not check.
_MOST_GRAPHS = 16
_MOST_SPLITS_OF_A_GRAPH = 3


class Split(NamedTuple):
    """A method of a split module that runs a graph, and whose memory was checked for calls of up to these sizes."""

    module: Any
    method: str
    sizes: tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Graph:
    """An exported call.

    Attributes:
        results: The structure of the call's result, and of its arguments afterwards.
        tensor_count: How many of the flat results are tensors. Numbers follow them.
        written: The positions of the tensors among the arguments that it writes to.
        is_planned: It is in the model's plan, and so is never dropped to make room.
    """

    key: object
    program: Serialized
    results: Spec
    tensor_count: int
    written: list[int]
    splits: list[Split] = dataclasses.field(default_factory=list)
    is_planned: bool = False

    @functools.cached_property
    def kept(self) -> set[str]:
        """The tensors of the cache that a call leaves as they are."""
        return paths_given(self.results)

    @functools.cached_property
    def _conditions(self) -> Any:
        return import_programs({"forward": self.program}, ANY_MODE, only_conditions=True)

    def takes(self, call: ModuleCall) -> bool:
        return call.key == self.key and torch.classes.cleave._GraphCall(*call.graph_arguments()).satisfies(
            self._conditions
        )

    def split_for(self, sizes: tuple[int, ...]) -> Split | None:
        holds = (each for each in self.splits if all(own <= most for own, most in zip(sizes, each.sizes, strict=True)))
        return next(holds, None)

    def add_split(self, split: Split) -> None:
        self.splits.append(split)
        if len(self.splits) > _MOST_SPLITS_OF_A_GRAPH:
            del self.splits[int(self.is_planned)]

    def finish(self, call: ModuleCall, passed: tuple[torch.Tensor, ...], returned: Any) -> Any:
        """The call's result, from what the graph returned for the tensors `passed`. It also changes the arguments."""
        for at in self.written:
            if passed[at] is not call.leaves.tensors[at]:
                call.leaves.tensors[at].copy_(passed[at])
        flat, cache = returned
        device = call.leaves.tensors[0].device if call.leaves.tensors else "cpu"
        leaves = Leaves([each.to(device) for each in flat[: self.tensor_count]], flat[self.tensor_count :], cache)
        builder = Builder(leaves, call.leaves)
        result, _, _ = builder.build(self.results)
        return result


class Graphs:
    """The graphs of one model, most recently used first. `cache` is the user's, as in a config."""

    def __init__(self, model: torch.nn.Module, cache: Mapping[str, int]) -> None:
        self.model, self.cache = model, cache
        self.all: list[Graph] = []
        self._own: set[int] = set()

    def stop_sharing(self, parameter: torch.Tensor) -> None:
        """A parameter on the host has the original model's memory, until something is about to write to it."""
        if parameter.is_cpu and parameter.untyped_storage()._cdata not in self._own:
            parameter.data = parameter.data.clone()
            self._own.add(parameter.untyped_storage()._cdata)

    def find(self, call: ModuleCall) -> Graph | None:
        graph = next((each for each in self.all if each.takes(call)), None)
        if graph is not None:
            self.all = [graph, *(each for each in self.all if each is not graph)]
        return graph

    def find_or_capture(self, call: ModuleCall) -> Graph:
        if (graph := self.find(call)) is None:
            capture = _Capture(self.model, call, self.cache)
            graph = capture.run()
            for path in capture.written_parameters:
                self.stop_sharing(self.model.get_parameter(path))
            spare = [each for each in self.all if not each.is_planned][_MOST_GRAPHS - 1 :]
            self.all = [graph, *(each for each in self.all if each not in spare)]
        return graph


def finished(program: ExportedProgram) -> Serialized:
    share_repeated_heads(program)
    return serialize(program, with_sample=False)


def dynamic_dims(tensor: torch.Tensor, in_cache: bool) -> dict[int, Any]:
    """An export is much quicker if it knows that the heads of a cache, and their width, are fixed."""
    if in_cache and tensor.dim() == 4:
        return {2: Dim.AUTO} | ({0: Dim.AUTO} if len(tensor) != 1 else {})
    return {dim: Dim.AUTO for dim, size in enumerate(tensor.shape) if size != 1}


class _Capture:
    def __init__(self, model: torch.nn.Module, call: ModuleCall, cache: Mapping[str, int]) -> None:
        self._model, self._call = model, call
        self._result_caches = {} if call.path else {position: name for name, position in cache.items()}
        self._cloned: set[str] = set()
        self.written_parameters: list[str] = []
        self._seen: tuple[Spec, int, list[int], set[str]]

    def run(self) -> Graph:
        program = self._export()
        # What is written in place has to stay with the caller. A clone need not, and can take the original's place.
        if not self._call.caches and (written := self._seen[3]):
            self._cloned = written
            program = self._export()
        return Graph(self._call.key, program, *self._seen[:3])

    def _export(self) -> Serialized:
        tensors, numbers, cache = self._call.as_example()
        shapes = (
            tuple(dynamic_dims(each, in_cache=False) for each in tensors),
            tuple(Dim.AUTO for _ in numbers),
            {path: dynamic_dims(each, in_cache=not self._call.caches) for path, each in cache.items()},
        )
        name = self._call.path or type(self._model).__name__
        with torch.inference_mode(False):
            example = (
                tuple(torch.zeros_like(each) for each in tensors),
                numbers,
                {path: torch.empty_like(each) for path, each in cache.items()},
            )
            exporter = Exporter(
                self._model, name, self._flat, (example, {}), with_gradients=self._call.needs_gradients, on_host=True
            )
            return exporter.export_widest(shapes, finished)

    def _flat(self, model: torch.nn.Module) -> Callable[..., Any]:
        def forward(tensors: tuple[torch.Tensor, ...], numbers: tuple[int, ...], cache: dict[str, torch.Tensor]) -> Any:
            versions = {key: each._version for key, each in (*enumerate(tensors), *cache.items())}
            parameters = [(path, each, each._version) for path, each in model.named_parameters()]
            join_lengths(cache, self._call.leaves)
            own = {path: each.clone() if path in self._cloned else each for path, each in cache.items()}
            builder = Builder(Leaves(list(tensors), list(numbers), own))
            args, kwargs = (builder.build(spec) for spec in self._call.specs)
            with lengths_from_zero():
                result = model.get_submodule(self._call.path).forward(*args, **kwargs)

            flattener = Flattener(Leaves(list(tensors), [], cache, objects=builder.objects))
            parts = (
                flattener.flatten(result, caches=self._result_caches),
                flattener.flatten(args),
                flattener.flatten(kwargs, caches={name: name for name in self._call.caches}),
            )
            leaves = flattener.leaves
            self.written_parameters = [path for path, each, version in parameters if each._version != version]
            self._seen = (
                ("container", tuple, None, (0, 1, 2), parts),
                len(leaves.tensors),
                [at for at, each in enumerate(tensors) if each._version != versions[at]],
                {path for path, each in cache.items() if each._version != versions[path]},
            )
            return (*leaves.tensors, *leaves.numbers), leaves.cache

        return forward
