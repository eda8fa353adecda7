"""From what users pass as a model and as examples, to a ScriptModule and positional arguments."""

import dataclasses
import functools
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.jit._recursive import wrap_cpp_module
from torch.utils._pytree import SUPPORTED_NODES, tree_leaves

from torch_cleave._ops import Error, call, call_long, first_line
from torch_cleave._plan import Plan
from torch_cleave._shards import keep_state_dict

Model = torch.nn.Module | ExportedProgram | str | os.PathLike[str]
Example = tuple[Any, ...] | Mapping[str, Any] | torch.Tensor
Call = tuple[tuple[Any, ...], dict[str, Any]]


def wrap(compiled: Any) -> torch.jit.ScriptModule:
    module: torch.jit.ScriptModule = wrap_cpp_module(compiled)
    if compiled.hasattr("_cleave_in_file") and compiled.getattr("_cleave_in_file"):
        module.__dict__["save"] = functools.partial(_save_beside, compiled)
    keep_state_dict(module, wrap)
    return module


def _save_beside(compiled: Any, f: str | os.PathLike[str], **options: Any) -> None:
    """PyTorch's `save` empties a file before it reads the weights, which may be in that very file."""
    target = Path(f).resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        call("_check_files", compiled)
        draft = Path(folder, target.name)
        compiled.save(str(draft), **options)
        draft.replace(target)


def mapped(model: Model, *, outlives_the_call: bool = False) -> Model:
    """For a path, its module with the weights left in the file. It must not reach the user, who could write to them."""
    if isinstance(model, str | os.PathLike):
        return wrap(call_long("_load_mapped", os.fspath(model), not outlives_the_call))
    return model


def runner_of(model: object) -> Any:
    """What runs the calls of a dispatched model, or None for any other."""
    return getattr(type(model), "_cleave_runner", None)


def is_python_module(model: Model) -> bool:
    if runner_of(model):
        raise Error("the model is dispatched already\n  pass the original")
    return isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule)


def example_of(method: str, example: Example | None) -> list[tuple[str, Example]]:
    """A method's one example, or none, as `to_script` takes it."""
    return [] if example is None else [(method, example)]


def to_script(
    model: Model, examples: Sequence[tuple[str, Example]] = (), dynamic_shapes: object = None
) -> torch.jit.ScriptModule:
    """An nn.Module is exported on the largest example of each method. Any other model needs none."""
    if not is_python_module(model):
        return _without_capture(model, dynamic_shapes)
    if not examples:
        raise Error("an nn.Module must be exported, which takes an example\n  give the arguments of forward as example")
    largest = {name: max((each for own, each in examples if own == name), key=_bytes_of) for name, _ in examples}
    return _captured(model, {name: to_call(each) for name, each in largest.items()}, dynamic_shapes)


def as_planned(model: Model, plan: Plan, example: Example | None, dynamic_shapes: object) -> torch.jit.ScriptModule:
    """The module that a plan is for. An nn.Module is exported again, on `example` or on what the plan records."""
    if not is_python_module(model):
        return _without_capture(model, dynamic_shapes)
    calls = {} if example is None else {"forward": to_call(example)}
    for recorded in json.loads(plan.to_json())["examples"]:  # Each method's largest comes first.
        if recorded["method"] not in calls:
            calls[recorded["method"]] = _recorded_call(recorded["arguments"])
    return _captured(model, calls, plan._dynamic_shapes if dynamic_shapes is None else dynamic_shapes)


def _without_capture(model: Model, dynamic_shapes: object) -> torch.jit.ScriptModule:
    if dynamic_shapes is not None:
        raise Error("dynamic_shapes is for an nn.Module, and this model's sizes are settled\n  leave it out")
    if isinstance(model, torch.jit.ScriptModule):
        return model
    if isinstance(model, str | os.PathLike):
        return wrap(call_long("_load", os.fspath(model), "cpu"))
    if not isinstance(model, ExportedProgram):
        raise Error(f"expected a module, an ExportedProgram or a path, and got {type(model).__name__}")
    from torch_cleave._exported import import_programs, serialize  # PyTorch takes a second to import its exporter.

    return wrap(import_programs({"forward": serialize(model)}))


def _captured(model: Any, calls: Mapping[str, Call], dynamic_shapes: object) -> torch.jit.ScriptModule:
    from torch_cleave._capture import capture  # PyTorch takes a second to import its exporter.

    return wrap(capture(model, calls, dynamic_shapes))


def _bytes_of(example: Example) -> int:
    leaves = tree_leaves(to_call(example))
    return sum(each.numel() * each.element_size() for each in leaves if isinstance(each, torch.Tensor))


def to_call(example: Example) -> Call:
    if isinstance(example, Mapping):
        return (), dict(example)
    return example if isinstance(example, tuple) else (example,), {}


def _recorded_call(outlines: list[Any]) -> Call:
    """Zeros, and the constants, in place of the arguments that a plan outlines."""
    try:
        values = call("_stand_in_example", json.dumps(outlines))
    except Error as error:
        raise Error(f"{first_line(error)}\n  give the example that the model was planned on") from None
    keywords = [each["keyword"] for each in outlines if isinstance(each, dict) and "keyword" in each]
    positional = len(values) - len(keywords)
    return values[:positional], dict(zip(keywords, values[positional:], strict=True))


def to_arguments(module: torch.jit.ScriptModule, method: str, example: Example) -> tuple[Any, ...]:
    arguments = _in_order(module, method, example)
    return tuple(typed(argument) for argument in arguments)


def typed(value: object) -> object:
    """An operator's argument gets its type from its contents, which a list that is empty or mixed does not settle.

    So lists cross as tuples, and such dicts as tuples of pairs. The library gives them the declared types.
    """
    if isinstance(value, list | tuple):
        return tuple(typed(item) for item in value)
    if (
        dataclasses.is_dataclass(value) and type(value) in SUPPORTED_NODES
    ):  # An exported method takes a dict of its fields.
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return typed({name: field for name, field in fields.items() if field is not None})
    if not torch._C._jit_try_infer_type(value).success():
        if isinstance(value, Mapping):
            return typed(list(value.items()))
        raise Error(
            f"the example holds a {type(value).__name__} that TorchScript has no type for\n"
            "  pass tensors, numbers, strings, None, and tuples, lists or dicts of those"
        )
    return value


def _in_order(module: torch.jit.ScriptModule, method: str, example: Example) -> tuple[Any, ...]:
    if not isinstance(example, Mapping):
        return example if isinstance(example, tuple) else (example,)
    if not module._c._has_method(method):
        return ()  # The library names the methods that exist.
    declared = module._c._get_method(method).schema.arguments[1:]
    names = [argument.name for argument in declared]
    unknown = [key for key in example if key not in names]
    missing = [each.name for each in declared if each.name not in example and not each.has_default_value()]
    if unknown or missing:
        problem = f"has no argument {unknown[0]!r}" if unknown else f"needs {missing[0]!r}"
        raise Error(
            f"{method} {problem}; it takes: {', '.join(names)}\n"
            "  a dict holds keyword arguments; to pass a dict itself, put it in a tuple"
        )
    return tuple(example.get(each.name, each.default_value) for each in declared)
