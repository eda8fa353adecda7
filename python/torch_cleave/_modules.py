"""From what users pass as a model and as examples, to a ScriptModule and positional arguments."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.jit._recursive import wrap_cpp_module
from torch.utils._pytree import tree_map_only

from torch_cleave._ops import Error, call_long

Model = torch.nn.Module | str | os.PathLike[str]
Example = tuple[Any, ...] | Mapping[str, Any] | torch.Tensor


def wrap(compiled: Any) -> torch.jit.ScriptModule:
    module: torch.jit.ScriptModule = wrap_cpp_module(compiled)
    return module


def mapped(model: Model, *, outlives_the_call: bool = False) -> Model:
    """For a path, its module with the weights left in the file. It must not reach the user, who could write to them."""
    if isinstance(model, str | os.PathLike):
        return wrap(call_long("_load_mapped", os.fspath(model), not outlives_the_call))
    return model


def to_script(model: Model, examples: Mapping[str, Example]) -> torch.jit.ScriptModule:
    if isinstance(model, torch.jit.ScriptModule):
        return model
    if isinstance(model, str | os.PathLike):
        return wrap(call_long("_load", os.fspath(model), "cpu"))
    if not isinstance(model, torch.nn.Module):
        raise Error(f"expected a module or a path, and got {type(model).__name__}")
    if not hasattr(torch.jit, "trace_module"):
        raise Error(
            f"an nn.Module must be traced, which torch {torch.__version__} cannot do\n"
            "  pass the path of a TorchScript file that torch 2.15 or earlier wrote, or use Cleave with such a torch"
        )
    if not examples:
        raise Error(
            "an nn.Module must be traced, which takes an example\n  pass a ScriptModule, from torch.jit.script or trace"
        )
    return _trace(model, examples)


def _trace(model: torch.nn.Module, examples: Mapping[str, Example]) -> torch.jit.ScriptModule:
    """Tracing runs the model, so it gets a copy of everything but the parameters."""
    by_keyword = [isinstance(example, Mapping) for example in examples.values()]
    if any(by_keyword) and not all(by_keyword):
        raise Error("to trace several methods, give all their examples as tuples or all as dicts")
    inputs = {
        name: tree_map_only(torch.Tensor, torch.clone, dict(example) if isinstance(example, Mapping) else example)
        for name, example in examples.items()
    }
    used_gpus = sorted({each.device.index for each in model.parameters() if each.is_cuda})
    try:
        stand_in = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
        with torch.no_grad(), torch.random.fork_rng(used_gpus, device_type="cuda"):
            traced: torch.jit.ScriptModule = torch.jit.trace_module(
                stand_in, inputs, check_trace=False, strict=False, example_inputs_is_kwarg=all(by_keyword)
            )
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise Error(
            f"cannot trace {type(model).__name__}: {cause}\n  check the example, or script or trace the model yourself"
        ) from error
    return traced


def to_arguments(module: torch.jit.ScriptModule, method: str, example: Example) -> tuple[Any, ...]:
    arguments = _in_order(module, method, example)
    return tuple(_typed(argument) for argument in arguments)


def _typed(value: object) -> object:
    """An operator's argument gets its type from its contents, which a list that is empty or mixed does not settle.

    So lists cross as tuples, and the library gives them the types that the method declares.
    """
    if isinstance(value, list | tuple):
        return tuple(_typed(item) for item in value)
    if not torch._C._jit_try_infer_type(value).success():
        if isinstance(value, Mapping) and not value:
            return ()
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
