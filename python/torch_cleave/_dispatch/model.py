"""The object that `dispatch` returns: a copy of the user's model, whose modules hand their calls to a `Runner`."""

import copy
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torch_cleave._dispatch.calls import by_keyword
from torch_cleave._dispatch.gate import GATE
from torch_cleave._dispatch.runner import Runner
from torch_cleave._dispatch.text import can_generate, rows_for_each_prompt, setting
from torch_cleave._ops import Error


class _Forward:
    """Takes the place of a module's `forward`. A copy of the module, as for an export, has the real one again."""

    def __init__(self, runner: Runner, path: str, forward: Callable[..., Any]) -> None:
        functools.update_wrapper(self, forward)
        self._runner, self._path, self._forward = runner, path, forward

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._forward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runner.run(self._path, *by_keyword(self._signature, args, kwargs))

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return copy.deepcopy(self._forward, memo)


class _Dispatched(torch.nn.Module):
    """What a dispatched model does differently from the user's class, which comes after this one among its bases."""

    _cleave_runner: Runner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with GATE.shared():
            return super().__call__(*args, **kwargs)

    def _apply(self, *_: Any, **__: Any) -> NoReturn:
        raise Error("a dispatched model cannot be moved or converted\n  do that to the original, and dispatch it again")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self._cleave_runner.graphs.model) not in memo:  # Otherwise it is a submodule's link to its parent.
            self.__reduce_ex__(0)
        return memo[id(self._cleave_runner.graphs.model)]

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise Error("a dispatched model cannot be copied or pickled\n  keep the original, or use torch_cleave.save")

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Libraries such as transformers' pipelines send a model to their device. Its inputs may be on any."""
        _, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if dtype not in (None, getattr(self, "dtype", None)) or memory_format is not None:
            self._apply()
        return self


class _Generating(_Dispatched):
    _cleave_room: threading.Semaphore  # The caches that the plan has room for.
    _cleave_threads: set[int]  # Those that have one. Assisted generation calls `generate` again.

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self._cleave_runner.check_limits(*_needs_of_generate(self, args, kwargs))
        if threading.get_ident() in self._cleave_threads:
            return super().generate(*args, **kwargs)  # type: ignore[misc]
        with self._cleave_room, GATE.shared():
            self._cleave_threads.add(threading.get_ident())
            try:
                return super().generate(*args, **kwargs)  # type: ignore[misc]
            finally:
                self._cleave_threads.remove(threading.get_ident())


def _needs_of_generate(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    """The rows and the tokens that a call of generate asks for, as far as its arguments show."""
    names = ("inputs", model.main_input_name, "inputs_embeds")
    prompt = next((each for each in (*args[:1], *map(kwargs.get, names)) if isinstance(each, torch.Tensor)), None)
    if prompt is None or prompt.dim() < 2:
        return 0, 0
    rows = len(prompt) * rows_for_each_prompt(model, kwargs)
    before = 0 if model.config.is_encoder_decoder else prompt.shape[1]
    if new := setting(model, kwargs, "max_new_tokens"):
        return rows, before + new
    return rows, kwargs.get("max_length") or before


class _StopSharing:
    """A hook that runs before a module loads new weights."""

    def __init__(self, runner: Runner) -> None:
        self._graphs = runner.graphs

    def __call__(self, module: torch.nn.Module, *_: object) -> None:
        for parameter in module.parameters(recurse=False):
            self._graphs.stop_sharing(parameter)

    def __deepcopy__(self, _: object) -> "_StopSharing":
        return self


def dispatched_model(runner: Runner) -> torch.nn.Module:
    """An object of a subclass, with the very attributes of `runner.graphs.model`, which keeps the user's own class."""
    plain = runner.graphs.model
    for path, module in plain.named_modules():
        module.forward = _Forward(runner, path, module.forward)
        module.register_load_state_dict_pre_hook(_StopSharing(runner))
    kind = type(plain)
    members: dict[str, Any] = {"__module__": kind.__module__, "__doc__": kind.__doc__, "_cleave_runner": runner}
    members |= {"_cleave_room": threading.Semaphore(runner.in_flight), "_cleave_threads": set()}
    if isinstance(getattr(kind, "device", None), property):  # transformers' users send their inputs there.
        members["device"] = property(lambda _: torch.device("cpu"))
    subclass = type(kind)(kind.__name__, (_Generating if can_generate(plain) else _Dispatched, kind), members)  # type: ignore[misc]
    model: torch.nn.Module = object.__new__(subclass)
    object.__setattr__(model, "__dict__", vars(plain))
    runner.watch_model()
    return model
