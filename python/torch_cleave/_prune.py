from collections.abc import Iterable
from numbers import Integral

import torch

from torch_cleave._modules import Example, Model, example_of, to_script, wrap
from torch_cleave._ops import Error, call_long

Names = str | int | Iterable[str | int]


def to_names(key: str, names: Names | None) -> list[str]:
    """A list of names, in which a number becomes a position in the result."""
    if names is None:
        return []
    if isinstance(names, set | frozenset) and key != "reserved":
        raise Error(f"{key} is a set, which has no order\n  pass a list")
    items = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if any(isinstance(each, bool) or not isinstance(each, str | Integral) for each in items):
        raise Error(f"{key} must hold names or positions, and is {names!r:.60}\n  write one as 'layer3'")
    return [each if isinstance(each, str) else f"[{each}]" for each in items]


def prune(
    module: Model,
    outputs: Names | None = None,
    inputs: Names | None = None,
    reserved: Names | None = None,
    *,
    method: str = "forward",
    example: Example | None = None,
    dynamic_shapes: object = None,
) -> torch.jit.ScriptModule:
    """A module whose `forward` computes just `outputs`, with its own copy of just the weights that they need.

    Args:
        module: A model, as `plan` takes it.
        outputs: Module paths ("layer3", or "relu#2" for a second call), node names, or positions in the result.
            Brackets take a part: "lstm[0]". One is returned as it is, and several as a tuple. None means the result.
        inputs: The inner values and original arguments that are the new arguments. None means the original's.
        reserved: Paths of attributes and submodules whose weights stay although they are unused.
        method: The method to prune.
        example: The method's arguments, which an nn.Module needs to be exported.
        dynamic_shapes: As for `plan`.
    """
    names = to_names("outputs", outputs), to_names("inputs", inputs), to_names("reserved", reserved)
    scripted = to_script(module, example_of(str(method), example), dynamic_shapes)
    return wrap(call_long("prune", scripted._c, *names, str(method)))
