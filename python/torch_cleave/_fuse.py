from typing import NamedTuple

import torch

from torch_cleave._modules import Example, Model, to_arguments, to_script, wrap
from torch_cleave._ops import call, call_long


class FusedGroup(NamedTuple):
    """Operators that run as one kernel, and the reads and writes that one call on the example does without."""

    name: str
    nodes: list[str]
    bytes_saved: int


def fuse(
    module: Model,
    example: Example = (),
    *,
    method: str = "forward",
    lone_ops: bool = False,
    exact: bool = False,
    dynamic_shapes: object = None,
) -> torch.jit.ScriptModule:
    """A drop-in whose layers, chains of elementwise operators and norm patterns run as one kernel each on the host.

    It has its own weights. Its file loads only after `import torch_cleave`.

    Args:
        module: A model, as `plan` takes it.
        example: The arguments of the method. Later calls may have other shapes.
        method: The method to fuse.
        lone_ops: Also wraps elementwise operators that have no neighbour to join.
        exact: Fuses only chains and norm patterns. No weight is packed, and no sum reordered.
        dynamic_shapes: As for `plan`.
    """
    scripted = to_script(module, [(method, example)], dynamic_shapes)
    arguments = to_arguments(scripted, method, example)
    return wrap(call_long("fuse", scripted._c, arguments, method, bool(lone_ops), bool(exact)))


def groups_of(module: torch.jit.ScriptModule) -> list[FusedGroup]:
    """The groups of a module that was fused, or split with `fuse`, in program order. Any other module has none."""
    if not isinstance(module, torch.jit.ScriptModule):
        return []
    return [FusedGroup(*group) for group in zip(*call("_groups_of", module._c), strict=True)]
