"""Exports an nn.Module with torch.export, and leaves the module, its example and the random generator as they were."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental import _config as shapes_config
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_cleave._exported import Modes, import_programs, quietly
from torch_cleave._ops import Error, first_line
from torch_cleave._watch import Watch

Call = tuple[tuple[Any, ...], dict[str, Any]]  # Arguments, and keywords.


def capture(model: torch.nn.Module, calls: Mapping[str, Call], dynamic_shapes: object) -> Any:
    """A compiled module with each of these methods, over the model's own weights. `dynamic_shapes` is for `forward`."""
    programs: dict[str, ExportedProgram] = {}
    depends_on_mode: set[str] = set()
    for method, call in calls.items():
        exporter = _Exporter(model, method, call)
        programs[method] = exporter.export(dynamic_shapes if method == "forward" else None)
        depends_on_mode |= exporter.watch.asked_for_mode
        if _has_control_flow(programs[method]):  # The watch does not see into it.
            depends_on_mode |= {path for path, _ in model.named_modules()}
    required = {
        path: module.training
        for path, module in model.named_modules()
        if path in depends_on_mode or module.training != model.training
    }
    return import_programs(programs, Modes(model.training, required))


class _Exporter:
    """Exports one method. That runs the model's code, so each attempt gets a copy of everything but the weights."""

    def __init__(self, model: torch.nn.Module, method: str, call: Call) -> None:
        self._model, self._method = model, method
        self._name = type(model).__name__ + ("" if method == "forward" else f".{method}")
        if not callable(getattr(model, method, None)):
            raise Error(f"{type(model).__name__} has no method {method!r}\n  check the keys of methods")
        # Zeros, as the export keeps its example and a .pt2 file holds it. Two arguments are then never one tensor.
        self._call = tree_map_only(torch.Tensor, _zeros_like, self._by_position(call))
        self.watch = Watch(model)

    def export(self, dynamic_shapes: object) -> ExportedProgram:
        try:
            program = self._widest_export() if dynamic_shapes is None else self._export(dynamic_shapes)
        except Exception as error:
            raise Error(f"cannot export {self._name}: {first_line(error)}\n  {_remedy(error)}") from error
        if self.watch.replaced:
            self._refuse_state(self.watch.replaced)
        return program

    def _by_position(self, call: Call) -> Call:
        """An exported method takes each argument in one way, so all that can go by position do."""
        signature = inspect.signature(getattr(self._model, self._method))
        try:
            bound = signature.bind(*call[0], **call[1])
        except TypeError as error:
            raise Error(
                f"the example does not suit {self._name}: {error}; it takes: {', '.join(signature.parameters)}\n"
                "  give its arguments as a tuple, or as a dict of keywords; to pass a dict itself, put it in a tuple"
            ) from None
        return bound.args, bound.kwargs

    def _widest_export(self) -> ExportedProgram:
        """Takes the first export that the model allows: for all sizes, for sizes from 2, or for the example's.

        For all sizes, the exporter assumes that no dynamic size is 1 wherever that matters. That is safe unless the
        model squeezes such a dimension, as the result then has another rank.
        """
        attempts: list[Callable[[], ExportedProgram | None]] = [self._export_for_all_sizes, self._export_dynamic]
        for attempt in attempts:
            try:
                if program := attempt():
                    return program
            except Exception:  # If the cause is not the dynamic sizes, the last attempt raises it too.
                continue
        return self._export(None)

    def _export_for_all_sizes(self) -> ExportedProgram | None:
        with shapes_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            program = self._export_dynamic()
        return None if _squeezes_dynamic_size(program) else program

    def _export_dynamic(self) -> ExportedProgram:
        shapes = ShapesCollection()
        for leaf in tree_leaves(self._call):
            if isinstance(leaf, torch.Tensor) and leaf.dim() > 0:
                shapes[leaf] = dict.fromkeys(range(leaf.dim()), Dim.AUTO)
        return self._export(shapes)

    def _export(self, dynamic_shapes: Any, without: list[tuple[str, str]] | None = None) -> ExportedProgram:
        stand_in, originals = _stand_in_for(self._model)
        for path, name in without or ():
            del vars(stand_in.get_submodule(path))[name]
        watch = self.watch = Watch(stand_in)
        method = getattr(stand_in, self._method)

        @functools.wraps(method)
        def forward(*args: object, **kwargs: object) -> object:
            with watch.watching():
                return method(*args, **kwargs)

        root = copy.copy(stand_in)  # It has the same submodules and weights. The method may call the real `forward`.
        root.forward = forward
        if self._method != "forward":
            root._forward_hooks, root._forward_pre_hooks = {}, {}
        gpus = sorted({each.device.index for each in self._model.parameters() if each.is_cuda})
        # With gradients on, the program records the model's own no_grad blocks.
        with torch.enable_grad(), torch.random.fork_rng(gpus, device_type="cuda"), quietly():
            program = torch.export.export(root, *self._call, dynamic_shapes=dynamic_shapes, strict=False)
        program.constants.update({path: originals.get(id(each), each) for path, each in program.constants.items()})
        return program

    def _refuse_state(self, replaced: list[tuple[str, str]]) -> None:
        """A program replaces no attribute. That is harmless if the method never reads the old value, so try without."""
        watch = self.watch
        try:
            self._export(None, without=replaced)
        except AttributeError as error:
            paths = [f"{path}.{name}".lstrip(".") for path, name in replaced if repr(name) in str(error)]
            raise Error(
                f"cannot export {self._name}: it reads and then replaces {(paths or [first_line(error)])[0]}, which a "
                "program would not do\n"
                "  keep state in a buffer that is written in place, or call the model once first if that is a cache"
            ) from None
        finally:
            self.watch = watch


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(tensor, requires_grad=False)


def _stand_in_for(model: torch.nn.Module) -> tuple[torch.nn.Module, dict[int, Any]]:
    """A copy with the model's own parameters and buffers, and the original of each other tensor, by its copy's id.

    The exporter runs writes to those other tensors for real.
    """
    copies = {id(each): each for each in itertools.chain(model.parameters(), model.buffers())}
    originals = {}
    for leaf in tree_leaves([vars(module) for module in model.modules()]):
        if isinstance(leaf, torch.Tensor) and id(leaf) not in copies:
            copies[id(leaf)] = leaf.detach().clone()
            originals[id(copies[id(leaf)])] = leaf
    return copy.deepcopy(model, copies), originals


def _nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


def _has_control_flow(program: ExportedProgram) -> bool:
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


def _remedy(error: Exception) -> str:
    text = str(error)
    if "data-dependent" in text:
        return (
            "the code branches on a tensor's values; write that with torch.cond, or state the bound with torch._check"
        )
    if "dynamic_shapes" in text or "Constraints violated" in text:
        return "correct dynamic_shapes, or leave it out"
    if "not a known type" in text or "Unsupported input type" in text:
        return "use tensors, tuples, lists, dicts or torch.export.register_dataclass; for a cache, pass use_cache=False"
    return "check the example, or change the model until torch.export.export takes it"
