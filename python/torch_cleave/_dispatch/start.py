"""The steps of `dispatch`."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from torch_cleave._copies import WatchedParameter, copy_with_tensors, like
from torch_cleave._dispatch.calls import ModuleCall, by_keyword
from torch_cleave._dispatch.gate import GATE
from torch_cleave._dispatch.graphs import Graphs, Split
from torch_cleave._dispatch.model import dispatched_model
from torch_cleave._dispatch.planning import USUAL_LENGTH, Attempt, Planner
from torch_cleave._dispatch.probe import PROMPT_LENGTH, calls_of_generate, is_causal, text_prompt
from torch_cleave._dispatch.runner import Runner, sizes_of
from torch_cleave._dispatch.shards import Shards
from torch_cleave._dispatch.text import (
    Conventions,
    Extent,
    can_generate,
    has_growing_cache,
    longest_of,
    rows_for_each_prompt,
)
from torch_cleave._dispatch.trees import mapped
from torch_cleave._exporter import Call
from torch_cleave._ops import Error, call_long
from torch_cleave._shards import shards_of


def dispatch(
    model: torch.nn.Module, example: Call | None, max_batch: int | None, max_length: int | None, keys: Mapping[str, Any]
) -> torch.nn.Module:
    conventions = Conventions(model)
    _check(model, conventions, example, max_length)
    cache = keys.get("cache") or {}
    config = {**keys, "donate": not cache}  # The tensors of a user's own cache may be in the user's variables.
    with GATE.alone(), torch.inference_mode(False), torch.no_grad():
        graphs = Graphs(copy_with_tensors(model, _shared_if_parameter)[0], cache)
        call = _example_call(graphs, example, max_batch)
        rows = rows_for_each_prompt(model, {}) if can_generate(model) else 1
        batch = max_batch or conventions.extent_of(call).batch * rows
        expected, in_pieces = _expected_calls(graphs, conventions, call, batch)
        as_given = {}
        if (
            example
            and "forward" not in expected
            and not conventions.can_go_in_pieces(model, call.kwargs)
            and conventions.is_call_of_forward(model, call)
        ):
            as_given["forward"] = call
        planner = Planner(graphs, conventions, expected, as_given, config, batch, in_pieces)
        if conventions.is_text and max_length is None:
            wanted = longest_of(model) or USUAL_LENGTH
            chosen = planner.with_fewest_cuts(lambda: planner.for_longest(wanted))
        else:
            wanted = max_length or 0
            chosen = planner.with_fewest_cuts(lambda: planner.for_length(wanted))
        if chosen.limits.get("max_length", 0) == wanted:  # Otherwise the memory is used up.
            chosen = planner.with_spare_cache(chosen)
        shards = _move_weights(graphs, conventions, chosen)
    strict = {name: value for name, value in chosen.limits.items() if name != "max_batch" or max_batch}
    runner = Runner(graphs, conventions, chosen.plan, config, chosen.limits, strict, shards)
    return dispatched_model(runner)


def _check(model: torch.nn.Module, conventions: Conventions, example: Call | None, max_length: int | None) -> None:
    name = type(model).__name__
    if any(each.is_meta for each in model.parameters()):
        raise Error(f"{name} has weights without data\n  load it without device_map, which leaves them in their file")
    if example is None and getattr(model, "main_input_name", None) != "input_ids":
        raise Error(f"{name} is no text model, so dispatch needs an example\n  give the arguments of its largest call")
    if max_length is not None and not conventions.is_text:
        raise Error(f"max_length counts tokens, which {name} does not take\n  give its largest call as the example")


def _shared_if_parameter(tensor: torch.Tensor, _: bool) -> torch.Tensor:
    """A call may write to buffers, and must leave the original's as they are."""
    return like(tensor, tensor.detach() if isinstance(tensor, torch.nn.Parameter) else tensor.detach().clone())


def _example_call(graphs: Graphs, example: Call | None, max_batch: int | None) -> ModuleCall:
    signature = inspect.signature(graphs.model.forward)
    try:
        arguments = by_keyword(signature, *(example or ((), text_prompt(max_batch or 1))))
    except TypeError as error:
        raise Error(
            f"the example does not suit forward: {error}\n  give a tuple of its arguments, or a dict of keywords"
        ) from None
    if unknown := graphs.cache.keys() - signature.parameters.keys():
        raise Error(f"cache has {min(unknown)!r}, which is no argument of forward\n  name the one that takes the state")
    args, kwargs = mapped(arguments, torch.Tensor.cpu)
    return ModuleCall("", args, kwargs, graphs.cache)


def _expected_calls(
    graphs: Graphs, conventions: Conventions, example: ModuleCall, batch: int
) -> tuple[dict[str, ModuleCall], bool]:
    """The calls to plan for, by the names of their methods, and whether a prompt can go in pieces."""
    if not can_generate(graphs.model):
        return {"forward": example}, False
    *earlier, step = calls_of_generate(graphs.model, example.kwargs, batch)
    if (
        len(earlier) == 1
        and not earlier[0].path
        and "input_ids" in step.kwargs
        and has_growing_cache(step)
        and is_causal(graphs.model)
        and conventions.note_decoder(step)
    ):
        # Exported with some tokens in its cache, it serves for any number of them.
        prefill = conventions.resized(step, Extent(batch, PROMPT_LENGTH, 2 * PROMPT_LENGTH + 2))
        graphs.find_or_capture(prefill)
        return {"prefill": prefill, "decode": step}, True
    if not earlier and not has_growing_cache(step):  # It generates without a cache.
        return {"forward": step}, False
    names = ["encode" if call.path else "prefill" for call in earlier]
    numbered = [name if names.count(name) == 1 else f"{name}_{at}" for at, name in enumerate(names)]
    return dict(zip([*numbered, "decode"], [*earlier, step], strict=True)), False


def _move_weights(graphs: Graphs, conventions: Conventions, chosen: Attempt) -> Shards:
    """Applies the plan, and makes the tensors on the devices those of the model and of all its graphs."""
    split = call_long("_apply_sharing", chosen.module, chosen.plan.to_json())
    moved: dict[int, torch.Tensor] = {}
    shards = Shards()
    for paths, dim, attributes in shards_of(split):
        whole = _attribute(chosen.module, paths[0])
        is_parameter = isinstance(whole, torch.nn.Parameter)
        moved[id(whole)] = WatchedParameter(whole.detach(), requires_grad=False) if is_parameter else whole
        shards.add(moved[id(whole)], dim, [split.getattr(name).detach() for name in attributes])
    for method, (graph, call) in chosen.methods.items():
        graph.is_planned = True
        graph.add_split(Split(split, method, sizes_of(call, conventions.extent_of(call))))
        for path, tensor in graph.program.weights.items():
            if _attribute(chosen.module, path) is tensor:  # Each method numbers its constants from zero.
                placed = _attribute(split, path).detach()  # It is empty if the tensor is in shards.
                moved.setdefault(id(tensor), like(tensor, placed) if placed.shape == tensor.shape else tensor)
    graphs.model = copy_with_tensors(graphs.model, lambda tensor, _: moved.get(id(tensor), tensor))[0]
    for graph in graphs.all:
        graph.program.weights.update({path: moved.get(id(each), each) for path, each in graph.program.weights.items()})
    return shards


def _attribute(module: Any, path: str) -> Any:
    return functools.reduce(lambda owner, name: owner.getattr(name), path.split("."), module)
