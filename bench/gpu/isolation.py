"""Runs a check in a process of its own. A fresh allocator is what a user gets, and a CUDA error ruins its process."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from typing import TypeVar

Result = TypeVar("Result")

# What a step may take, so that it ends within ten minutes.
STEP_SECONDS = 540


def run_isolated(deadline: float, function: Callable[..., Result], *arguments: object) -> Result:
    """Raises what the function raises, and an error if its process dies or time.monotonic() passes the deadline."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        future = pool.submit(function, *arguments)
        if not wait([future], max(deadline - time.monotonic(), 0)).done:
            for child in multiprocessing.active_children():
                child.kill()
            raise TimeoutError(f"the step's {STEP_SECONDS} seconds are over")
        return future.result()
