"""Makes a module of an nn.Module's methods, each exported on its example."""

import inspect
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_cleave._exported import Modes, Serialized, import_programs, serialize
from torch_cleave._exporter import Call, Exporter, has_control_flow
from torch_cleave._ops import Error


def capture(model: torch.nn.Module, calls: Mapping[str, Call], dynamic_shapes: object) -> Any:
    """A compiled module with each of these methods, over the model's own weights. `dynamic_shapes` is for `forward`."""
    programs = {}
    depends_on_mode: set[str] = set()
    for method, given in calls.items():
        name = type(model).__name__ + ("" if method == "forward" else f".{method}")
        # Zeros, as the export keeps its example and a .pt2 file holds it. Two arguments are then never one tensor.
        call = tree_map_only(torch.Tensor, torch.zeros_like, _by_position(model, method, name, given))
        exporter = Exporter(model, name, operator.attrgetter(method), call, with_hooks=method == "forward")
        if method == "forward" and dynamic_shapes is not None:
            programs[method], branches = exporter.export(dynamic_shapes, _finish)
        else:
            programs[method], branches = exporter.export_widest(_all_dynamic(call), _finish)
        depends_on_mode |= exporter.asked_for_mode
        if branches:  # The exporter does not see who asks in there.
            depends_on_mode |= {path for path, _ in model.named_modules()}
    required = {
        path: module.training
        for path, module in model.named_modules()
        if path in depends_on_mode or module.training != model.training
    }
    return import_programs(programs, Modes(model.training, required))


def _finish(program: ExportedProgram) -> tuple[Serialized, bool]:
    return serialize(program), has_control_flow(program)


def _by_position(model: torch.nn.Module, method: str, name: str, call: Call) -> Call:
    """An exported method takes each argument in one way, so all that can go by position do."""
    if not callable(getattr(model, method, None)):
        raise Error(f"{type(model).__name__} has no method {method!r}\n  check the keys of methods")
    signature = inspect.signature(getattr(model, method))
    try:
        bound = signature.bind(*call[0], **call[1])
    except TypeError as error:
        raise Error(
            f"the example does not suit {name}: {error}; it takes: {', '.join(signature.parameters)}\n"
            "  give its arguments as a tuple, or as a dict of keywords; to pass a dict itself, put it in a tuple"
        ) from None
    return bound.args, bound.kwargs


def _all_dynamic(call: Call) -> ShapesCollection:
    shapes = ShapesCollection()
    for leaf in tree_leaves(call):
        if isinstance(leaf, torch.Tensor) and leaf.dim() > 0:
            shapes[leaf] = dict.fromkeys(range(leaf.dim()), Dim.AUTO)
    return shapes
