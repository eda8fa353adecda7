"""Runs torch.export on a model, and leaves the model and the random generator as they were."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shapes_config
from torch.utils._pytree import tree_leaves

from torch_cleave._exported import quietly
from torch_cleave._ops import Error, first_line, progress
from torch_cleave._watch import Watch

Call = tuple[tuple[Any, ...], dict[str, Any]]  # Arguments, and keywords.


def copy_with_tensors(
    model: torch.nn.Module, replace: Callable[[torch.Tensor, bool], torch.Tensor]
) -> tuple[torch.nn.Module, dict[int, torch.Tensor]]:
    """A deep copy, and the original of each of its tensors by that tensor's id.

    `replace` makes each tensor of the copy. It is also told whether the tensor is a parameter or a buffer.
    """
    registered = {id(each) for each in (*model.parameters(), *model.buffers())}
    leaves = tree_leaves([vars(module) for module in model.modules()])
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}
    copies: dict[int, Any] = {key: replace(tensor, key in registered) for key, tensor in tensors.items()}
    originals = {id(copies[key]): tensor for key, tensor in tensors.items()}
    return copy.deepcopy(model, copies), originals


def like(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data`, as a parameter that needs no gradient if `original` is a parameter."""
    return torch.nn.Parameter(data, requires_grad=False) if isinstance(original, torch.nn.Parameter) else data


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
        self._replaced: list[tuple[str, str]] = []
        self.asked_for_mode: set[str] = set()

    def export(self, dynamic_shapes: object) -> ExportedProgram:
        with self._reporting():
            return self._stateless(self._attempt(dynamic_shapes))

    def export_widest(self, dynamic_shapes: object) -> ExportedProgram:
        """Takes the first export that the model allows: for all sizes, for sizes from 2, or for the example's.

        For all sizes, the exporter assumes that no dynamic size is 1 wherever that matters. That is safe unless the
        model squeezes such a dimension, as the result then has another rank.
        """
        with self._reporting():
            for all_sizes in (True, False):
                try:
                    with shapes_config.patch(backed_size_oblivious=all_sizes):  # type: ignore[attr-defined]
                        program = self._attempt(dynamic_shapes)
                except Exception:  # If the cause is not the dynamic sizes, the last attempt raises it too.
                    continue
                if not (all_sizes and _squeezes_dynamic_size(program)):
                    return self._stateless(program)
            return self._stateless(self._attempt(None))

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with progress(f"exporting {self._name}"):
                yield
        except Error:
            raise
        except Exception as error:
            raise Error(f"cannot export {self._name}: {first_line(error)}\n  {_remedy(error)}") from error

    def _stand_in(self, tensor: torch.Tensor, is_registered: bool) -> torch.Tensor:
        if not is_registered:  # The exporter runs writes to such a tensor for real.
            return tensor.detach().to("cpu" if self._on_host else tensor.device, copy=True)
        return like(tensor, torch.empty_like(tensor, device="cpu")) if self._on_host else tensor

    def _attempt(self, dynamic_shapes: Any, without: Sequence[tuple[str, str]] = ()) -> ExportedProgram:
        stand_in, originals = copy_with_tensors(self._model, self._stand_in)
        for path, name in without:
            del vars(stand_in.get_submodule(path))[name]
        watch, function = Watch(stand_in), self._function_of(stand_in)

        @functools.wraps(function)
        def forward(*args: object, **kwargs: object) -> object:
            with watch.watching():
                return function(*args, **kwargs)

        root = copy.copy(stand_in)  # It has the same submodules and weights. The function may call the real `forward`.
        root.forward = forward
        if not self._with_hooks:
            root._forward_hooks, root._forward_pre_hooks = {}, {}
        gpus = sorted({each.device.index for each in stand_in.parameters() if each.is_cuda})
        with torch.set_grad_enabled(self._with_gradients), torch.random.fork_rng(gpus, device_type="cuda"), quietly():
            program = torch.export.export(root, *self._call, dynamic_shapes=dynamic_shapes, strict=False)
        for weights in (program.state_dict, program.constants):
            weights.update({path: originals.get(id(each), each) for path, each in weights.items()})
        if not without:
            self.asked_for_mode, self._replaced = watch.asked_for_mode, watch.replaced
        return program

    def _stateless(self, program: ExportedProgram) -> ExportedProgram:
        """A program replaces no attribute. That is harmless if the code never reads the old value, so try without."""
        try:
            if self._replaced:
                self._attempt(None, without=self._replaced)
        except AttributeError as error:
            paths = [f"{path}.{name}".lstrip(".") for path, name in self._replaced if repr(name) in str(error)]
            raise Error(
                f"cannot export {self._name}: it reads and then replaces {(paths or [first_line(error)])[0]}, which a "
                "program would not do\n"
                "  keep state in a buffer that is written in place, or call the model once first if that is a cache"
            ) from None
        return program


def _nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    return [node for graph in graphs for node in graph.nodes]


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
