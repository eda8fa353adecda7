"""Gives a split whose weights are in shards the `state_dict` of its original."""

from typing import Any

import torch


def shards_of(compiled: Any) -> list[tuple[list[str], int, list[str]]]:
    """For each sharded weight of the `state_dict`: its paths, the dimension that is cut, and its shards' attributes."""
    table = compiled.getattr("_cleave_shards") if compiled.hasattr("_cleave_shards") else []
    return [entry for entry in table if entry[0]]


def keep_state_dict(module: torch.jit.ScriptModule) -> None:
    def join(_: object, state: dict[str, Any], prefix: str, __: object) -> None:
        for paths, dim, attributes in table:
            whole = torch.cat([state.pop(prefix + name).detach().cpu() for name in attributes], dim)
            state.update({prefix + path: whole for path in paths})

    def cut(state: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors = rest[-1]
        for paths, dim, attributes in table:
            shards = [compiled.getattr(name) for name in attributes]
            sizes = [each.shape[dim] for each in shards]
            shape = torch.Size([*shards[0].shape[:dim], sum(sizes), *shards[0].shape[dim + 1 :]])
            for key in (prefix + path for path in paths if prefix + path in state):
                whole, state[key] = state[key], torch.empty(0)
                if whole.shape == shape:
                    state.update(zip((prefix + name for name in attributes), whole.split(sizes, dim), strict=True))
                else:
                    errors.append(f"size mismatch for {key}: the given shape is {whole.shape}, and the model's {shape}")

    compiled = module._c
    if table := shards_of(compiled):
        module._state_dict_hooks[-1] = join
        module._load_state_dict_pre_hooks[-1] = cut
