"""A dispatched model keeps each sharded parameter whole on the host, and its graphs read the shards on the devices."""

import dataclasses
from typing import Any

import torch

from torch_cleave._dispatch.snapshot import address_of


@dataclasses.dataclass(eq=False)
class _Sharded:
    whole: torch.Tensor
    dim: int
    shards: list[torch.Tensor]
    seen: tuple[object, int] = (None, 0)

    def state(self) -> tuple[object, int]:
        return address_of(self.whole), self.whole._version


class Shards:
    """Keeps the shards up to date with their parameters."""

    def __init__(self) -> None:
        self._all: list[_Sharded] = []

    def add(self, whole: torch.Tensor, dim: int, shards: list[torch.Tensor]) -> None:
        self._all.append(_Sharded(whole, dim, shards))
        self._all[-1].seen = self._all[-1].state()

    def as_argument(self) -> tuple[Any, ...]:
        return tuple((each.whole, each.dim, each.shards) for each in self._all)

    def are_current(self) -> bool:
        return all(each.seen == each.state() for each in self._all)

    @torch.inference_mode(False)
    @torch.no_grad()
    def refresh(self) -> None:
        for each in (each for each in self._all if each.seen != each.state()):
            parts = each.whole.split([shard.shape[each.dim] for shard in each.shards], each.dim)
            for at, part in enumerate(parts):
                # A shard on the host may view the parameter's old memory, which is the original model's.
                if each.shards[at].is_cpu and each.seen[0] != address_of(each.whole):
                    each.shards[at] = part.clone()
                else:
                    each.shards[at].copy_(part)
            each.seen = each.state()
