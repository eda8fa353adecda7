"""Times candidates by turns, so that a change in the machine's speed touches them alike."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torchscript


def turns_of(
    calls: Sequence[Callable[[], object]], turns: int, turn_seconds: float, warm_ups: int = 3, pause: float = 0
) -> list[list[float]]:
    """For each call, its seconds in each turn. A `pause` before each lets the threads of the one before fall asleep."""
    repeats = []
    for call in calls:
        for _ in range(warm_ups):  # The executor optimises over its first calls.
            start = time.perf_counter()
            call()
        repeats.append(max(1, int(turn_seconds / (time.perf_counter() - start))))
    times: list[list[float]] = [[] for _ in calls]
    for turn in range(turns):
        for call, count, own in list(zip(calls, repeats, times, strict=True))[:: -1 if turn % 2 else 1]:
            time.sleep(pause)
            start = time.perf_counter()
            for _ in range(count):
                call()
            own.append((time.perf_counter() - start) / count)
    return times


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def models_in(folder: str, pattern: str = "*") -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    """The name, the module and the inputs of each NAME.FORM.pt that has a NAME.inputs.pt."""
    import torchvision  # noqa: F401 (the detection models need its operators)

    for path in sorted(Path(folder).glob(pattern + ".pt")):
        if not path.name.endswith(".inputs.pt"):
            yield path.stem, torchscript.load(path), torch.load(path.with_name(path.name.split(".")[0] + ".inputs.pt"))
