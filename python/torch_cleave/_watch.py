"""Notes what a model's Python code does during an export, and that its exported program will not do."""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str)


def _differs(before: object, after: object) -> bool:
    if _is_plain(before) and _is_plain(after):
        return repr(before) != repr(after)  # Unlike the values, this holds NaN equal to itself.
    return before is not after and (_is_plain(before) or isinstance(before, torch.Tensor))


class Watch:
    """What the code has done inside `watching`.

    Attributes:
        asked_for_mode: The paths of the modules whose `training` was read.
        replaced: The attributes other than buffers that got a new value, each as its module's path and its name.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.asked_for_mode: set[str] = set()
        self.replaced: list[tuple[str, str]] = []
        self._modules = dict(model.named_modules())
        # The exporter calls a module through a proxy at times, which has the module's own `__dict__`.
        self._paths = {id(vars(module)): path for path, module in self._modules.items()}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def read_mode(module: torch.nn.Module) -> object:
            if not torch.compiler.is_dynamo_compiling() and id(module.__dict__) in self._paths:
                self.asked_for_mode.add(self._paths[id(module.__dict__)])
            return module.__dict__["training"]

        def write_mode(module: torch.nn.Module, training: bool) -> None:
            module.__dict__["training"] = training

        before = {path: dict(vars(module)) for path, module in self._modules.items()}
        with mock.patch.object(torch.nn.Module, "training", property(read_mode, write_mode), create=True):
            yield
        self.replaced = [
            (path, name)
            for path, attributes in before.items()
            for name, value in attributes.items()
            if _differs(value, vars(self._modules[path]).get(name, value))
        ]
