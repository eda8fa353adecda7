"""Keeps other threads out of PyTorch's modules during an export, which patches `nn.Module` for the whole process."""

import contextlib
import threading
from collections.abc import Iterator

from torch_cleave._ops import Error


class Gate:
    """A lock that many threads share while they call a model, and that one takes alone to capture a graph."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[int] = set()
        self._owner: int | None = None

    def _step_out(self) -> bool:
        """Waits outside until no thread is alone. Returns whether this one was inside."""
        me = threading.get_ident()
        if self._owner == me:
            raise Error("a dispatched model is called by one that is being dispatched\n  dispatch only the outer one")
        was_inside = me in self._inside
        self._inside.discard(me)
        self._changed.notify_all()
        self._changed.wait_for(lambda: self._owner is None)
        return was_inside

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """May be nested. Each entry first lets a thread through that waits to be alone."""
        with self._changed:
            was_inside = self._step_out()
            self._inside.add(threading.get_ident())
        try:
            yield
        finally:
            if not was_inside:
                with self._changed:
                    self._inside.discard(threading.get_ident())
                    self._changed.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._changed:
            was_inside = self._step_out()
            self._owner = threading.get_ident()
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._inside)
            yield
        finally:
            with self._changed:
                self._owner = None
                if was_inside:
                    self._inside.add(threading.get_ident())
                self._changed.notify_all()


GATE = Gate()
