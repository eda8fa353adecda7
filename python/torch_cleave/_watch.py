"""Notes what a model's Python code does during an export, and that its exported program will not do."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten_with_path, tree_map_with_path

from torch_cleave._ops import Error

_KEPT_BY_THE_EXPORTER = ("_parameters", "_buffers", "_modules")


class Unreadable:
    """Stands for a value that the model's code must not look at."""

    def __bool__(self) -> NoReturn:
        raise TypeError("it was read")


def _mark(leaf: object) -> object:
    """What shows whether a number, a text or a tensor was replaced. None for anything else."""
    if leaf is None or isinstance(leaf, bool | int | float | str | torch.SymInt):
        return repr(leaf)
    return id(leaf) if isinstance(leaf, torch.Tensor) and not isinstance(leaf, torch.nn.Parameter) else None


def _state_of(module: torch.nn.Module) -> dict[str, Any]:
    """The attributes whose changes an exported program would lose."""
    unset = {name: None for name, buffer in module._buffers.items() if buffer is None}
    return unset | {name: value for name, value in vars(module).items() if name not in _KEPT_BY_THE_EXPORTER}


class Watch:
    """What the code has done inside `watching`.

    Args:
        model: The model whose code will run.
        flips_grad_mode: Gives that code the wrong answer when it asks whether gradients are on.

    Attributes:
        asked_for_mode: The paths of the modules whose `training` was read.
        asked_for_grad_mode: Whether it called `torch.is_grad_enabled`.
        replaced: By module path and name, the attributes that changed. Each has `Unreadable` in its changed parts.
    """

    def __init__(self, model: torch.nn.Module, *, flips_grad_mode: bool = False) -> None:
        self.asked_for_mode: set[str] = set()
        self.asked_for_grad_mode = False
        self.replaced: dict[tuple[str, str], Any] = {}
        self._flips_grad_mode = flips_grad_mode
        self._modules = dict(model.named_modules())
        # The exporter calls a module through a proxy at times, which has the module's own `__dict__`.
        self._paths = {id(vars(module)): path for path, module in self._modules.items()}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        states = {path: _state_of(module) for path, module in self._modules.items()}
        # This keeps the old tensors alive, so that no new one gets the id of one.
        leaves = {path: dict(tree_flatten_with_path(state)[0]) for path, state in states.items()}
        read_data = vars(torch._C.TensorBase)["data"].__get__
        with (
            mock.patch.object(torch.nn.Module, "training", self._mode(), create=True),
            mock.patch.object(torch, "is_grad_enabled", self._grad_mode()),
            mock.patch.object(torch.Tensor, "data", property(read_data, _refuse_data), create=True),
            mock.patch.object(torch.Tensor, "contiguous", _recorded_contiguous, create=True),
        ):
            yield
        for path, module in self._modules.items():
            now = _state_of(module) | {name: module._buffers[name] for name in states[path] if name in module._buffers}
            self._note_changes(path, states[path], leaves[path], now)

    def _note_changes(self, path: str, names: dict[str, Any], before: dict[Any, Any], now: dict[str, Any]) -> None:
        changed = set()

        def hide(place: Any, leaf: object) -> object:
            is_new_attribute = place[0].key not in names  # Libraries add flags, so only a tensor counts.
            is_same = _mark(leaf) is None or (place in before and _mark(leaf) == _mark(before[place]))
            if is_same or (is_new_attribute and not isinstance(leaf, torch.Tensor)):
                return leaf
            changed.add(place[0].key)
            return Unreadable()

        hidden = tree_map_with_path(hide, now)
        self.replaced |= {(path, name): hidden[name] for name in sorted(changed)}

    def _mode(self) -> property:
        def read(module: torch.nn.Module) -> object:
            if not torch.compiler.is_dynamo_compiling() and id(module.__dict__) in self._paths:
                self.asked_for_mode.add(self._paths[id(module.__dict__)])
            return module.__dict__["training"]

        def write(module: torch.nn.Module, training: bool) -> None:
            module.__dict__["training"] = training

        return property(read, write)

    def _grad_mode(self) -> Any:
        def is_grad_enabled() -> bool:
            answer = torch._C.is_grad_enabled()
            if torch.compiler.is_dynamo_compiling() or sys._getframe(1).f_globals.get("__name__", "").startswith(
                "torch."
            ):
                return answer
            self.asked_for_grad_mode = True
            return answer != self._flips_grad_mode

        return is_grad_enabled


def _refuse_data(*_: object) -> NoReturn:
    raise Error(
        "the model assigns to a tensor's data, which an exported program would not do\n  write to it with copy_"
    )


def _recorded_contiguous(tensor: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    """The method leaves no trace if the example is contiguous already, and a later input need not be."""
    return torch.ops.aten.contiguous.default(tensor, memory_format=memory_format)
