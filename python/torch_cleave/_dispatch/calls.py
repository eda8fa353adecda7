"""One call of a module of the model."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torch_cleave._dispatch.trees import Flattener


def by_keyword(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same arguments, by keyword if all of them can be, and in one order, so that equal calls look equal."""
    if args:
        signature.bind(*args, **kwargs)  # Raises the TypeError that the model would.
        named = [each.name for each in signature.parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        if list(signature.parameters)[: len(args)] == named[: len(args)] and len(named) >= len(args):
            args, kwargs = (), {**dict(zip(named, args, strict=False)), **kwargs}
    order = {name: at for at, name in enumerate(signature.parameters)}
    return args, dict(sorted(kwargs.items(), key=lambda item: (order.get(item[0], len(order)), item[0])))


class ModuleCall:
    """A module's path and its arguments, which are also taken apart.

    Attributes:
        key: All that an exported graph takes for fixed, other than sizes.
    """

    def __init__(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any], caches: Iterable[str] = ()) -> None:
        """`caches` names the keywords that stay on their devices, beside transformers' caches."""
        self.path, self.args, self.kwargs, self.caches = path, args, kwargs, tuple(caches)
        flattener = Flattener()
        self.specs = flattener.flatten(args), flattener.flatten(kwargs, caches={name: name for name in self.caches})
        self.leaves = flattener.leaves
        tensors = [*self.leaves.tensors, *self.leaves.cache.values()]
        self.needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        self.key = path, self.specs, self.needs_gradients

    def with_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "ModuleCall":
        return ModuleCall(self.path, args, kwargs, self.caches)

    def graph_arguments(self) -> tuple[tuple[torch.Tensor, ...], tuple[int, ...], dict[str, torch.Tensor]]:
        """What a graph takes. Its tensors are dense and on the host, as those of its export were."""
        tensors = tuple(each.cpu().contiguous() for each in self.leaves.tensors)
        return tensors, tuple(self.leaves.numbers), self.leaves.cache

    def as_example(self) -> tuple[Any, ...]:
        """The same for the planner, with a cache on the host that nothing has written to, and so takes no memory."""
        tensors, numbers, cache = self.graph_arguments()
        blank = {path: torch.empty(each.shape, dtype=each.dtype) for path, each in cache.items()}
        return tuple(each.detach() for each in tensors), numbers, blank
