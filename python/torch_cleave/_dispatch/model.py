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
from torch_cleave._dispatch.text import CACHE, can_generate
from torch_cleave._ops import Error


class _Forward:
    """Takes the place of a module's `forward`. In a copy of the module, such as an export makes, the real one is back."""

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

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        shared = [each for each in self.parameters() if each.is_cpu]  # The original has the same memory.
        for parameter in shared:
            parameter.data = parameter.data.clone()
        if shared:
            self._cleave_runner.forget_graphs()
        return super().load_state_dict(*args, **kwargs)


class _Generating(_Dispatched):
    _cleave_room: threading.Semaphore  # The caches that the plan has room for.

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self._cleave_runner.check_limits(*_needs_of_generate(self, args, kwargs))
        with self._cleave_room, GATE.shared():
            return super().generate(*args, **kwargs)  # type: ignore[misc]


def _needs_of_generate(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    """The rows and the tokens that a call of generate asks for, as far as its arguments show."""
    settings = kwargs.get("generation_config") or model.generation_config
    names = ("inputs", model.main_input_name, "inputs_embeds")
    prompt = next((each for each in (*args[:1], *map(kwargs.get, names)) if isinstance(each, torch.Tensor)), None)
    if prompt is None or prompt.dim() < 2:
        return 0, 0
    copies = max(kwargs.get(name, getattr(settings, name, 1)) or 1 for name in ("num_beams", "num_return_sequences"))
    before = 0 if model.config.is_encoder_decoder else prompt.shape[1]
    if kwargs.get("max_new_tokens"):
        return len(prompt) * copies, before + kwargs["max_new_tokens"]
    return len(prompt) * copies, kwargs.get("max_length") or (0 if CACHE in kwargs else before)


def dispatched_model(runner: Runner) -> torch.nn.Module:
    """An object of a subclass, with the very attributes of `runner.graphs.model`, which keeps the user's own class."""
    plain = runner.graphs.model
    for path, module in plain.named_modules():
        module.forward = _Forward(runner, path, module.forward)
    kind = type(plain)
    members: dict[str, Any] = {"__module__": kind.__module__, "__doc__": kind.__doc__, "_cleave_runner": runner}
    members["_cleave_room"] = threading.Semaphore(runner.in_flight)
    if isinstance(getattr(kind, "device", None), property):  # transformers' users send their inputs there.
        members["device"] = property(lambda _: torch.device("cpu"))
    subclass = type(kind)(kind.__name__, (_Generating if can_generate(plain) else _Dispatched, kind), members)  # type: ignore[misc]
    model: torch.nn.Module = object.__new__(subclass)
    object.__setattr__(model, "__dict__", vars(plain))
    runner.watch_model()
    return model
