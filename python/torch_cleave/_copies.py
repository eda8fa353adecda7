"""Copies a model's Python objects, with tensors of the caller's choice."""

import copy
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


class WatchedParameter(torch.nn.Parameter):
    """A write through its `data` changes its version, which for any other tensor it does not."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        vars(torch._C.TensorBase)["data"].__set__(self, tensor)


def like(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data`, as a parameter that needs no gradient if `original` is a parameter."""
    return torch.nn.Parameter(data, requires_grad=False) if isinstance(original, torch.nn.Parameter) else data


def copy_with_tensors(
    model: torch.nn.Module, replace: Callable[[torch.Tensor, bool], torch.Tensor]
) -> tuple[torch.nn.Module, dict[int, torch.Tensor]]:
    """A deep copy, and the original of each of its tensors by that tensor's id.

    `replace` makes each tensor of the copy. It is also told whether the tensor is a parameter or a buffer.
    """
    registered = {id(each) for each in (*model.parameters(), *model.buffers())}
    leaves = {id(leaf): leaf for leaf in tree_leaves([vars(module) for module in model.modules()])}
    tensors = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
    copies: dict[int, Any] = {key: replace(tensor, key in registered) for key, tensor in tensors.items()}
    originals = {id(copies[key]): tensor for key, tensor in tensors.items()}
    copies |= {key: leaf for key, leaf in leaves.items() if _is_handle(leaf)}

    # deepcopy shares functions. A hook that closes over the model would then read and write the original.
    cells: list[tuple[types.CellType, types.CellType]] = []
    functions = [leaf for leaf in leaves.values() if isinstance(leaf, types.FunctionType)]
    for function in functions:  # The list grows by the functions that these close over.
        if function.__closure__ and id(function) not in copies:
            own = tuple(types.CellType() for _ in function.__closure__)
            copies[id(function)] = _with_closure(function, own)
            filled = [(new, old) for new, old in zip(own, function.__closure__, strict=True) if old != types.CellType()]
            functions += [old.cell_contents for _, old in filled if isinstance(old.cell_contents, types.FunctionType)]
            cells += filled
    result = copy.deepcopy(model, copies)
    for new, old in cells:
        new.cell_contents = copies.get(id(old.cell_contents), old.cell_contents)
    return result, originals


def _with_closure(function: types.FunctionType, cells: tuple[types.CellType, ...]) -> types.FunctionType:
    result = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
    )
    result.__kwdefaults__ = function.__kwdefaults__
    vars(result).update(vars(function))
    return result


def _is_handle(value: object) -> bool:
    """Whether a value cannot be copied, as a lock or an open file cannot."""
    try:
        if not isinstance(value, torch.Tensor | torch.nn.Module):
            copy.copy(value)
    except TypeError:
        return True
    return False
