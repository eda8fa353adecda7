from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from torch_cleave._modules import Example, Model, example_of, to_script, wrap
from torch_cleave._ops import translated
from torch_cleave._prune import to_names


class Span(NamedTuple):
    """Some nodes of a block, with the values that enter and leave them."""

    nodes: list[str]
    inputs: list[str]
    outputs: list[str]


class DependencyIndex:
    """Who writes and who reads each value of one block, and edits that keep those answers right.

    It works on a copy of the method, with its calls inlined. Nodes are named as in a plan. A value has the name of the
    node that makes it, with "[1]" for one of several results, or that of its argument or weight. An `If` or a `Loop`
    stands for all that its blocks do. Lists of nodes are in program order. An nn.Module needs an `example`.

    Attributes:
        parent: The index of the block around this one, or None.
    """

    def __init__(self, module: Model, method: str = "forward", *, example: Example | None = None) -> None:
        compiled = to_script(module, example_of(str(method), example))._c
        self._native: Any = translated(torch.classes.cleave._DependencyIndex, compiled, str(method))
        self.parent: DependencyIndex | None = None

    def _call(self, name: str, *arguments: object) -> Any:
        return translated(getattr(self._native, name), *arguments)

    def __str__(self) -> str:
        return str(self._call("graph"))

    @property
    def owner(self) -> str | None:
        """The node of `parent` that holds this block."""
        name: str | None = self._call("owner")
        return name

    def nodes(self) -> list[str]:
        return list(self._call("nodes"))

    def reads(self, node: str) -> list[str]:
        """What a node or its blocks take from outside it. Constants other than tensors are no values."""
        return list(self._call("reads", node))

    def writes(self, node: str) -> list[str]:
        """A node's results, and then what it is given to write to in place."""
        return list(self._call("writes", node))

    def readers(self, value: str) -> list[str]:
        return list(self._call("readers", value))

    def writers(self, value: str) -> list[str]:
        """The node that makes a value, and those that may then write to it in place, through any alias."""
        return list(self._call("writers", value))

    def between(self, start: Iterable[str] = (), end: Iterable[str] = ()) -> Span:
        """The nodes that depend on the values `start` and that the values `end` depend on. No values set no limit."""
        return Span(*self._call("between", to_names("start", start), to_names("end", end)))

    def blocks(self, node: str) -> list[DependencyIndex]:
        """The indexes of a node's blocks: two for an `If`, and one for a `Loop`. All see each other's edits."""
        children = []
        for native in self._call("blocks", node):
            child = DependencyIndex.__new__(DependencyIndex)
            child._native, child.parent = native, self
            children.append(child)
        return children

    def should_remove(self, node: str) -> bool:
        """Whether nothing that a node writes is read or wanted.

        A node stays if it has no results, has side effects, communicates, writes to what the caller or the module can
        see, or draws random numbers before another does.
        """
        return bool(self._call("should_remove", node))

    def want(self, values: Iterable[str]) -> None:
        """Makes the method return these values, in place of what it did."""
        self._call("want", to_names("values", values))

    def crop_input(self, node: str, value: str) -> None:
        """Stops a node from reading a value.

        A list loses the element, and an optional argument becomes None. Any other node must then be removed.
        """
        self._call("crop_input", node, value)

    def crop_output(self, node: str, value: str) -> None:
        """Stops a node from making a value, which becomes a new argument if it is still read or wanted."""
        self._call("crop_output", node, value)

    def remove(self, node: str, reserved: Iterable[str] = ()) -> None:
        """Removes a node. What it reads of `reserved` stays wanted, and what it makes of them becomes an argument.

        It is an error if any other of its results is still read.
        """
        self._call("remove", node, to_names("reserved", reserved))

    def module(self) -> torch.jit.ScriptModule:
        """The edited method as the `forward` of a module, with a copy of the weights that are read or reserved."""
        return wrap(self._call("module"))
