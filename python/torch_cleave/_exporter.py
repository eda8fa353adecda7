"""Runs torch.export on a model, and leaves the model and the random generator as they were."""

import contextlib
import copy
import functools
import gc
import os
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
import torch.fx.config
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shapes_config
from torch.utils._pytree import tree_leaves

from torch_cleave._copies import copy_with_tensors, like
from torch_cleave._exported import quietly
from torch_cleave._ops import Error, first_line, progress
from torch_cleave._watch import Watch

Call = tuple[tuple[Any, ...], dict[str, Any]]  # Arguments, and keywords.


_Result = TypeVar("_Result")


class _Way(NamedTuple):
    """One way to export.

    Attributes:
        for_all_sizes: The exporter assumes that no dynamic size is 1 where that matters, and does not rule 1 out.
            That is safe unless the model squeezes such a dimension, as the result then has another rank.
    """

    dynamic_shapes: Any
    for_all_sizes: bool = False
    with_gradients: bool = False


class Exporter:
    """Exports one function of a model. That runs the model's code, so each attempt gets a copy of all but the weights.

    Args:
        model: The model, whose weights the program will have.
        name: What errors call the function.
        function_of: Gives the function for a copy of the model.
        call: Its example.
        with_hooks: The function is `forward`, and the model's own hooks run around it.
        with_gradients: Records the model's `no_grad` blocks, which matter only if gradients will be taken.
        on_host: Exports it as if all its weights were on the host. torch.export takes none on several devices.

    Attributes:
        asked_for_mode: After an export, the paths of the modules whose `training` was read.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        name: str,
        function_of: Callable[[Any], Callable[..., Any]],
        call: Call,
        *,
        with_hooks: bool = False,
        with_gradients: bool = True,
        on_host: bool = False,
    ) -> None:
        self._model, self._name, self._function_of, self._call = model, name, function_of, call
        self._with_hooks, self._with_gradients, self._on_host = with_hooks, with_gradients, on_host
        self.asked_for_mode: set[str] = set()

    def export(self, dynamic_shapes: object, finish: Callable[[ExportedProgram], _Result]) -> _Result:
        """`finish` makes of the program what the caller needs."""
        return self._first_of([_Way(dynamic_shapes)], finish)

    def export_widest(self, dynamic_shapes: object, finish: Callable[[ExportedProgram], _Result]) -> _Result:
        """Takes the first export that the model allows: for all sizes, for sizes from 2, or for the example's."""
        return self._first_of([_Way(dynamic_shapes, for_all_sizes=True), _Way(dynamic_shapes), _Way(None)], finish)

    def _first_of(self, ways: list[_Way], finish: Callable[[ExportedProgram], _Result]) -> _Result:
        """If no way works, the last has the plainest cause."""
        if self._with_gradients:  # Some models run only without them.
            ways = [*(way._replace(with_gradients=True) for way in ways), *ways]
        with progress(f"exporting {self._name}"), _without_overheads():
            for way in ways:
                try:
                    program, watch = self._attempt(way)
                    if way.for_all_sizes and _squeezes_dynamic_size(program):
                        continue
                    code = _code_of(program)  # Before `finish` changes it.
                    result = finish(program)
                    break
                except Exception as error:
                    if isinstance(error, Error) and way is ways[-1]:
                        raise
                    if way is ways[-1] or (way.dynamic_shapes is None and _depends_on_data(error)):
                        raise Error(f"cannot export {self._name}: {_cause(error)}\n  {_remedy(error)}") from error
            self._check_repeatable(way, code, watch)
        self.asked_for_mode = watch.asked_for_mode
        return result

    def _stand_in(self, tensor: torch.Tensor, is_registered: bool) -> torch.Tensor:
        if not is_registered:  # The exporter runs writes to such a tensor for real.
            return tensor.detach().to("cpu" if self._on_host else tensor.device, copy=True)
        return like(tensor, torch.empty_like(tensor, device="cpu")) if self._on_host else tensor

    def _attempt(
        self, way: _Way, attributes: Mapping[tuple[str, str], object] | None = None, flips_grad_mode: bool = False
    ) -> tuple[ExportedProgram, Watch]:
        stand_in, originals = copy_with_tensors(self._model, self._stand_in)
        for (path, name), value in (attributes or {}).items():
            vars(stand_in.get_submodule(path))[name] = value
        watch, function = Watch(stand_in, flips_grad_mode=flips_grad_mode), self._function_of(stand_in)

        run: Callable[..., object] = stand_in._call_impl if self._with_hooks else function

        @functools.wraps(function)
        def forward(*args: object, **kwargs: object) -> object:
            with watch.watching():
                return run(*args, **kwargs)

        root = copy.copy(stand_in)  # It has the same submodules and weights. The function may call the real `forward`.
        root.forward, root._forward_hooks, root._forward_pre_hooks = forward, {}, {}
        gpus = sorted({each.device.index for each in stand_in.parameters() if each.is_cuda})
        with (
            shapes_config.patch(backed_size_oblivious=way.for_all_sizes),  # type: ignore[attr-defined]
            torch.set_grad_enabled(way.with_gradients),
            torch.random.fork_rng(gpus, device_type="cuda"),
            quietly(),
        ):
            program = torch.export.export(root, *self._call, dynamic_shapes=way.dynamic_shapes, strict=False)
        for weights in (program.state_dict, program.constants):
            weights.update({path: originals.get(id(each), each) for path, each in weights.items()})
        return program, watch

    def _check_repeatable(self, way: _Way, code: list[object], watch: Watch) -> None:
        """A program replaces no attribute, and has one grad mode. That is harmless if neither changes its code."""

        def gives_same_code(**changes: Any) -> bool:
            try:
                return _code_of(self._attempt(way, **changes)[0]) == code
            except Exception:
                return False

        if watch.replaced and not gives_same_code(attributes=watch.replaced):
            paths = [f"{path}.{name}".lstrip(".") for path, name in watch.replaced][:3]
            raise Error(
                f"cannot export {self._name}: it reads and then replaces {' or '.join(paths)}, "
                "which a program would not do\n"
                "  keep state in a buffer that is written in place, or call the model once first if that is a cache"
            )
        if watch.asked_for_grad_mode and not gives_same_code(flips_grad_mode=True):
            raise Error(
                f"cannot export {self._name}: what it computes depends on torch.is_grad_enabled()\n"
                "  export it yourself, in the grad mode that you will use, and split the exported program"
            )


@contextlib.contextmanager
def _without_overheads() -> Iterator[None]:
    """An export would spend seconds on collecting garbage, of which it makes little, and on stack traces."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True):
            yield
    finally:
        if was_collecting:
            gc.enable()


def _nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def _code_of(program: ExportedProgram) -> list[object]:
    """Its operators and their constant arguments."""
    calls = [node for node in _nodes(program) if node.op == "call_function"]
    return [(node.target, repr(torch.fx.map_arg((node.args, node.kwargs), lambda _: None))) for node in calls]


def has_control_flow(program: ExportedProgram) -> bool:
    targets = [node.target for node in _nodes(program) if isinstance(node.target, torch._ops.HigherOrderOperator)]
    return any(not target.name().startswith("wrap_") for target in targets)


def _squeezes_dynamic_size(program: ExportedProgram) -> bool:
    for node in _nodes(program):
        if getattr(node.target, "overloadpacket", None) in (torch.ops.aten.squeeze, torch.ops.aten.squeeze_):
            sizes = node.all_input_nodes[0].meta["val"].shape
            dims = tree_leaves(node.args[1:]) or range(len(sizes))
            if len(sizes) > 0 and any(not isinstance(sizes[dim], int) for dim in dims):
                return True
    return False


def _depends_on_data(error: Exception) -> bool:
    return "data-dependent" in str(error)


def _cause(error: Exception) -> str:
    """The first line, and the last place in the model's own code."""
    libraries = (str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parent) + os.sep)
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(libraries)]
    return first_line(error) + "".join(f", at {Path(each.filename).name}:{each.lineno}" for each in frames[-1:])


def _remedy(error: Exception) -> str:
    text = str(error)
    if _depends_on_data(error):
        return (
            "the code branches on a tensor's values; write that with torch.cond, or state the bound with torch._check"
        )
    if "dynamic_shapes" in text or "Constraints violated" in text:
        return "correct dynamic_shapes, or leave it out"
    if "not a known type" in text or "Unsupported input type" in text:
        return "use tensors, tuples, lists, dicts or torch.export.register_dataclass; for a cache, pass use_cache=False"
    return "check the example, or change the model until torch.export.export takes it, or pass it as TorchScript"
