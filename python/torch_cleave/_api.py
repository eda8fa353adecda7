import inspect
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

import torch

from torch_cleave._config import Devices, to_json
from torch_cleave._modules import (
    Example,
    Model,
    as_planned,
    example_of,
    is_python_module,
    mapped,
    runner_of,
    to_arguments,
    to_call,
    to_script,
    wrap,
)
from torch_cleave._ops import Error, call, call_long
from torch_cleave._plan import Plan
from torch_cleave._profile import Profile
from torch_cleave._support import take_predicates

_Module = TypeVar("_Module", bound=torch.nn.Module)


def _examples(
    example: Example | None, examples: Sequence[Example], methods: Mapping[str, Example] | None
) -> list[tuple[str, Example]]:
    """Each example with its method's name."""
    if not isinstance(examples, list | tuple):
        raise Error(f"examples is a {type(examples).__name__}\n  give a list of them, or just one as example")
    for_forward = list(examples) if example is None else [example, *examples]
    return [*(("forward", each) for each in for_forward), *(methods or {}).items()] or [("forward", ())]


def _bind(
    module: Model, examples: list[tuple[str, Example]], dynamic_shapes: object
) -> tuple[torch.jit.ScriptModule, tuple[object, ...]]:
    """The module as TorchScript, and the examples as its arguments."""
    scripted = to_script(module, examples, dynamic_shapes)
    return scripted, tuple((name, to_arguments(scripted, name, each)) for name, each in examples)


def _checked(plan: Plan) -> Plan:
    if not isinstance(plan, Plan):
        raise Error(f"expected a Plan, and got {type(plan).__name__}\n  read JSON with Plan.from_json")
    return plan


def _call_planner(
    operator: str,
    module: Model,
    example: Example | None,
    devices: Devices,
    examples: Sequence[Example],
    methods: Mapping[str, Example] | None,
    dynamic_shapes: object = None,
    **keys: object,
) -> Any:
    """Calls an operator that plans. `keys` are those of a config, which the library checks."""
    scripted, pairs = _bind(module, _examples(example, examples, methods), dynamic_shapes)
    plain_devices, masks = take_predicates(devices, lambda: call_long("_describe_nodes", scripted._c, pairs))
    return call_long(operator, scripted._c, pairs, to_json(devices=plain_devices, **keys), masks)


def plan(
    module: Model,
    example: Example | None = None,
    *,
    devices: Devices = (),
    examples: Sequence[Example] = (),
    strategy: str = "auto",
    objective: str = "latency",
    overflow: str = "auto",
    shard: str = "auto",
    methods: Mapping[str, Example] | None = None,
    dynamic_shapes: object = None,
    move_random_ops: bool = False,
    pin: Mapping[str, str | torch.device] | None = None,
    keep_together: Sequence[str] = (),
    require_full_support: bool = False,
    stage_prefix: str = "stage_",
    fuse: bool = False,
    fuse_exact: bool = False,
    in_flight: int = 1,
    advise: bool = False,
    bounds: Mapping[str, int] | None = None,
    cache: Mapping[str, int] | None = None,
    donate: bool = False,
    frequency: Mapping[str, float] | None = None,
    device_map: Mapping[str, int | str | torch.device] | None = None,
    max_memory: Mapping[int | str, int | str] | None = None,
    allows_single_node_partition: bool = False,
    non_compute_ops: Sequence[str] = (),
    allowed_single_node_partition_ops: Sequence[str] = (),
    remove_bookend_non_compute_ops: bool = False,
    min_block_size: int = 1,
    profile: Profile | str | os.PathLike[str] | None = None,
    links: Sequence[Mapping[str, object]] = (),
    memory_model: str = "peak",
    time_model: str = "stages",
    one_stage_each: bool = False,
    saturate_host: bool = False,
    node_to_partition: Mapping[str, int] | None = None,
    partition_to_devices: Mapping[int, Sequence[int]] | None = None,
) -> Plan:
    """Chooses a device for each node of a model.

    Args:
        module: An nn.Module, which is exported; an ExportedProgram; a ScriptModule; or the path of a file with either.
        example: The arguments of `forward`, as a tuple or as a dict of keywords. Use the largest that it will get.
            An exported program's own example is the default.
        devices: In order, each a dict as `Device` describes, or a text such as "cuda:0=8GiB". They need not be
            present if their memory is given. "auto" stands for those of this machine.
        examples: More examples for `forward`. The plan fits them all, and its times are for the largest.
        strategy: "auto", "single", "capability", "size_based", "sparse_nn", "cost_aware", "kl_based" or "aot_based".
        objective: "latency" or "throughput".
        overflow: For weights that stay on the host: "stream" copies them to a device on each call, "compute" runs
            their operators on the host, and "auto" chooses by cost.
        shard: "auto" cuts operators that are too large into shards and chunks, "any" may also split sums, and "off"
            cuts nothing.
        methods: More methods to split over the same placement of the weights, each with its example.
        dynamic_shapes: For an nn.Module, as torch.export takes them. By default, each size that can vary does.
        move_random_ops: Lets random operators run on any device, where they draw other numbers.
        pin: Puts a module path or a node on a device, given by its name.
        keep_together: Module paths, each of which stays on one device.
        require_full_support: Fails, with the list of them, if any operators are supported only by the last device.
        stage_prefix: What the stages' names start with.
        fuse: Plans and runs each layer and each chain of small operators as one node. The split then needs Cleave.
        fuse_exact: With `fuse`, fuses only chains and norm patterns. No weight is packed, and no sum reordered.
        in_flight: The requests of a pipeline that the devices must have room for at once.
        advise: Plans again with more memory and with more operators, so that `explain` can tell what would help.
        bounds: For a node or a module path: the most elements that its mask, `nonzero`, `unique` or NMS selects.
        cache: Arguments that stay on their devices between calls, each with its successor's position in the result.
        donate: The caller gives up the cache that it passes. C++ callers and `dispatch` can; a call from Python cannot.
        frequency: How often each method runs, relative to the others.
        device_map: accelerate's. It yields to pins, to operator support and to what must stay together.
        max_memory: accelerate's. It sets the devices' memory, and adds those that are not listed.
        allows_single_node_partition: For "capability": keeps groups with at most one computing node.
        non_compute_ops: For "capability": operators that do not count as computing, beside aten::view.
        allowed_single_node_partition_ops: For "capability": operators that may stand alone in a group.
        remove_bookend_non_compute_ops: For "capability": trims what does not compute off a group's entry and exit.
        min_block_size: For "capability": the fewest computing nodes in a group.
        profile: Measured costs, from `profile`, or the path of a saved one.
        links: Each a dict of "bandwidth" in bytes a second, and perhaps "latency", "from" and "to".
        memory_model: "peak", or torch.fx's "additive".
        time_model: "stages", or torch.fx's "dataflow".
        one_stage_each: For "auto": no device but the overflow runs a second stage.
        saturate_host: Copies the stages to idle devices that are large enough.
        node_to_partition: For "aot_based": the partition of each node or module path.
        partition_to_devices: For "aot_based": each partition's devices, as places in `devices`.
    """
    arguments = dict(locals())
    made = Plan.from_json(_call_planner("_plan_methods", mapped(arguments.pop("module")), **arguments))
    made._dynamic_shapes = dynamic_shapes
    return made


def profile(
    module: Model,
    example: Example | None = None,
    *,
    devices: Devices = (),
    examples: Sequence[Example] = (),
    methods: Mapping[str, Example] | None = None,
    dynamic_shapes: object = None,
    move_random_ops: bool = False,
) -> Profile:
    """Times each node on each device, which must be present, and the transfers between them.

    The arguments are those of `plan`.
    """
    scripted, pairs = _bind(module, _examples(example, examples, methods), dynamic_shapes)
    plain_devices, _ = take_predicates(devices, lambda: "[]")
    config = to_json(devices=plain_devices, move_random_ops=move_random_ops)
    return Profile.from_json(call_long("_profile_methods", scripted._c, pairs, config))


def revise(module: Model, plan: Plan, example: Example | None = None, *, dynamic_shapes: object = None) -> Plan:
    """Verifies a plan that was edited, and computes its stages and figures anew. `apply` and `save` do so themselves.

    It sizes the model on tensors like those that it was planned on, unless `example` gives `forward` others.
    """
    scripted = as_planned(mapped(module), _checked(plan), example, dynamic_shapes)
    arguments = () if example is None else to_arguments(scripted, "forward", example)
    return plan._edited(call_long("_revise", scripted._c, plan.to_json(), arguments))


def to_accelerate(
    module: Model, plan: Plan, *, example: Example | None = None, dynamic_shapes: object = None
) -> dict[str, Any]:
    """The plan's `device_map` and `max_memory`, as accelerate and transformers take them. See `apply` too."""
    scripted = as_planned(mapped(module), _checked(plan), example, dynamic_shapes)
    keys: dict[str, Any] = json.loads(call_long("_to_accelerate", scripted._c, plan.to_json()))
    keys["max_memory"] = {int(key) if key.isdigit() else key: size for key, size in keys["max_memory"].items()}
    return keys


def apply(
    module: Model, plan: Plan, *, example: Example | None = None, dynamic_shapes: object = None
) -> torch.jit.ScriptModule:
    """A drop-in for the model that runs as planned. It has its own weights.

    An nn.Module is exported again, on tensors like those that it was planned on.

    Args:
        module: The model that was planned, or one of the same structure.
        plan: Its plan.
        example: For an nn.Module whose example had what a plan does not record, such as a list of numbers.
        dynamic_shapes: Those that an nn.Module was planned with, if the plan was since read from JSON.
    """
    scripted = as_planned(mapped(module, outlives_the_call=True), _checked(plan), example, dynamic_shapes)
    return wrap(call_long("apply", scripted._c, plan.to_json()))


def split(
    module: Model,
    example: Example | None = None,
    *,
    devices: Devices = (),
    examples: Sequence[Example] = (),
    methods: Mapping[str, Example] | None = None,
    **options: Any,
) -> torch.jit.ScriptModule:
    """`plan`, then `apply`. It takes the arguments of `plan`."""
    inspect.signature(plan).bind(module, **options)  # Raises TypeError for a keyword that `plan` does not take.
    lasting = mapped(module, outlives_the_call=True)
    return wrap(_call_planner("_split_methods", lasting, example, devices, examples, methods, **options))


def dispatch(
    model: _Module,
    example: Example | None = None,
    *,
    devices: Devices,
    max_batch: int | None = None,
    max_length: int | None = None,
    **config: Any,
) -> _Module:
    """A copy of the model whose weights are on the devices, and which is used as the model is, `generate` included.

    Args:
        model: Any nn.Module that torch.export takes. It stays as it was.
        example: The arguments of `forward` or of `generate`. A text model of transformers needs none.
        devices: As for `plan`.
        max_batch: The most rows in a call, beams included. By default it plans for the example's, or for one.
        max_length: The most tokens in a row, prompt included. By default, the longest that fits.
        config: The other keys of `plan`.
    """
    inspect.signature(plan).bind(model, **config)  # Raises TypeError for a keyword that `plan` does not take.
    if not is_python_module(model):
        raise Error(f"dispatch takes an nn.Module, and got {type(model).__name__}\n  use torch_cleave.split for that")
    if unsuited := config.keys() & {"examples", "methods", "dynamic_shapes", "donate"}:
        raise Error(f"dispatch decides on {min(unsuited)} by itself\n  leave it out")
    for name, value, least in (("max_batch", max_batch, 1), ("max_length", max_length, 4)):
        if value is not None and (not isinstance(value, int) or value < least):
            raise Error(f"{name} is {value!r}\n  give a whole number of at least {least}")
    from torch_cleave._dispatch import start  # PyTorch takes a second to import its exporter.

    call = None if example is None else to_call(example)
    return cast(_Module, start.dispatch(model, call, max_batch, max_length, {"devices": devices, **config}))


def plan_of(module: torch.nn.Module) -> Plan | None:
    """The plan that a split module or a dispatched model carries, or None for any other module."""
    if runner := runner_of(module):
        return cast(Plan, runner.plan)
    text = call("_plan_of", module._c) if isinstance(module, torch.jit.ScriptModule) else None
    return None if text is None else Plan.from_json(text)


def load(path: str | os.PathLike[str], map_location: str | torch.device | None = None) -> torch.jit.ScriptModule:
    """Loads a .pt2 or TorchScript file. Weights land where the file says, or all on `map_location`."""
    return wrap(call_long("_load", os.fspath(path), None if map_location is None else str(map_location)))


def save(
    module: Model,
    path: str | os.PathLike[str],
    plan: Plan | None = None,
    *,
    example: Example | None = None,
    dynamic_shapes: object = None,
) -> None:
    """Saves a module atomically, as an ordinary TorchScript file.

    With a plan, it writes the split of the module without touching the plan's devices, which may be absent. For
    several ranks it writes one file for each instead: "split.rank0.pt" and so on. To a path that ends in ".pt2", it
    writes an exported model as a placed program. `example` and `dynamic_shapes` are as for `apply`.

    A dispatched decoder is saved as a module that C++ can generate from.
    """
    if plan is None and (runner := runner_of(module)):
        from torch_cleave._dispatch.saving import saved_decoder

        scripted = wrap(saved_decoder(runner))
    elif plan is None:
        scripted = to_script(mapped(module), example_of("forward", example), dynamic_shapes)
    else:
        scripted = as_planned(mapped(module), _checked(plan), example, dynamic_shapes)
    call_long("_save", scripted._c, os.fspath(path), None if plan is None else plan.to_json())
