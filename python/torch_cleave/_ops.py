"""Calls into torch.ops.cleave."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from _torch_cleave_native import PACKAGE, check_torch

from torch_cleave import _sim_backend

check_torch(torch.__version__)
if not hasattr(torch.ops.cleave, "plan"):  # It may have been preloaded, or loaded by hand.
    torch.ops.load_library(str(PACKAGE / "lib/libcleave.so"))
torch.ops.cleave._allow_progress_bars()


class Error(RuntimeError):
    """What every function of torch_cleave raises. The message names the cause and the remedy."""

    __module__ = "torch_cleave"


def first_line(error: BaseException) -> str:
    """The cause in another library's error, which may go on for pages."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def translated(function: Callable[..., Any], *arguments: object) -> Any:
    """Calls into the library, whose errors arrive as RuntimeError."""
    try:
        return function(*arguments)
    except RuntimeError as error:
        raise Error(str(error)) from None


def call(name: str, *arguments: object) -> Any:
    """Calls an operator that returns at once."""
    return translated(getattr(torch.ops.cleave, name).default, *arguments)


@contextlib.contextmanager
def progress(label: str) -> Iterator[None]:
    """Shows the library's progress bar, if standard error is a terminal, during a step that runs in Python."""
    bar = torch.classes.cleave._ProgressBar(label)
    try:
        yield
    finally:
        bar.close()


def call_long(name: str, *arguments: object) -> Any:
    """Calls an operator on a thread of its own: Python handles Ctrl-C only while its main thread is not in C++."""
    outcome: list[Any] = []
    done, ending = threading.Event(), threading.Lock()

    def work() -> None:
        try:
            outcome.append(call(name, *arguments))
        except BaseException as error:
            outcome.append(error)
        finally:
            with ending:  # The request lasts until here, even if a second Ctrl-C ends the wait.
                call("_interrupt", threading.get_native_id(), False)
                done.set()

    worker = threading.Thread(target=work, name=f"cleave {name}")
    worker.start()
    try:
        done.wait()
    except BaseException:
        with ending:
            call("_interrupt", worker.native_id, not done.is_set())
        done.wait()
        raise
    if torch._C._get_privateuse1_backend_name() == "sim":  # A config or a file named the simulated devices.
        _sim_backend.register()
    result = outcome.pop()
    if isinstance(result, BaseException):
        raise result
    return result
