from collections.abc import Iterable
from numbers import Integral

import torch

from torch_cleave._modules import Model, to_script, wrap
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
) -> torch.jit.ScriptModule:
    """A module whose `forward` computes just `outputs`, with its own copy of just the weights that they need.

    Args:
        module: A ScriptModule, or the path of one.
        outputs: Module paths ("layer3", or "relu#2" for a second call), node names, or positions in the result.
            Brackets take a part: "lstm[0]". One is returned as it is, and several as a tuple. None means the result.
        inputs: The inner values and original arguments that are the new arguments. None means the original's.
        reserved: Paths of attributes and submodules whose weights stay although they are unused.
        method: The method to prune.
    """
    names = to_names("outputs", outputs), to_names("inputs", inputs), to_names("reserved", reserved)
    return wrap(call_long("prune", to_script(module, {})._c, *names, str(method)))
