"""Prunes real models, and compares the results with torchvision's feature extractor and with forward hooks.

usage: check_pruning.py ZOO.py [NAME...]

ZOO.py has a dict `ZOO` from each name to a function that returns a model, its example and its forms, and the
names of torchvision's classifiers in `VISION`. bench/make_models.py is such a file.
"""

import io
import runpy
import sys
import warnings
from collections import defaultdict
from typing import Any

import torch
import torch_cleave
import torchscript
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision.models.feature_extraction import create_feature_extractor

Example = tuple[Any, ...]


def reloaded(module: torch.jit.ScriptModule) -> Any:
    file = io.BytesIO()
    torchscript.save(module, file)
    file.seek(0)
    return torchscript.load(file)


def weight_bytes(module: nn.Module) -> int:
    storages = [tensor.untyped_storage() for tensor in module.state_dict().values()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def difference(expected: object, actual: object) -> float:
    """The largest, relative to the size of the expected numbers. Tracing drops the results that nothing uses."""
    wanted, got = ([leaf for leaf in tree_leaves(each) if isinstance(leaf, Tensor)] for each in (expected, actual))
    assert got, "there are no tensors to compare"
    worst = 0.0
    for tensor in got:
        like = [each.double() for each in wanted if each.shape == tensor.shape]
        worst = max(worst, min(float((each - tensor).abs().max() / (each.abs().max() + 1e-30)) for each in like))
    return worst


def hooked(model: nn.Module, example: Example, names: list[str]) -> dict[str, list[Any]]:
    """What each of the modules returned, call by call."""
    seen: dict[str, list[Any]] = defaultdict(list)

    def hook_for(name: str) -> Any:
        return lambda _module, _inputs, result: seen[name].append(tree_map_only(Tensor, torch.clone, result))

    hooks = [model.get_submodule(name).register_forward_hook(hook_for(name)) for name in names]
    model(*example)
    for hook in hooks:
        hook.remove()
    return seen


def tail_from(module: Any, cut: str) -> tuple[Any, list[str]]:
    """The tail, and its inputs: the cut, and the values that the errors ask for, or else the model's arguments."""
    inputs = [cut]
    while True:
        try:
            return torch_cleave.prune(module, inputs=inputs), inputs
        except torch_cleave.Error as error:
            if not str(error).startswith("the outputs need "):  # Those values cannot be cut, so it remakes them.
                inputs = [cut, *(argument.name for argument in module.forward.schema.arguments[1:])]
                return torch_cleave.prune(module, inputs=inputs), inputs
            inputs += str(error).removeprefix("the outputs need ").split(", which")[0].split(" and ")[0].split(", ")


def check_cuts(module: Any, example: Example, cuts: list[str]) -> str:
    whole, worst, most = module(*example), 0.0, 0
    for cut in cuts:
        tail, inputs = tail_from(module, cut)
        between = reloaded(torch_cleave.prune(module, inputs))(*example)
        worst = max(worst, difference(whole, reloaded(tail)(*(between if len(inputs) > 1 else [between]))))
        most = max(most, len(inputs))
    return f"{len(cuts)} cuts of at most {most} values differ by {worst:.0e}"


def check_vision(model: nn.Module, module: Any, example: Example) -> str:
    names = list(hooked(model, example, [name for name, _ in model.named_children()]))
    worst, ratio = 0.0, 0.0
    for name in names:
        extractor = create_feature_extractor(model, [name])
        pruned = reloaded(torch_cleave.prune(module, [name]))
        worst = max(worst, difference(extractor(*example)[name], pruned(*example)))
        ratio = max(ratio, weight_bytes(pruned) / weight_bytes(extractor))
    return f"{len(names)} children differ by {worst:.0e} with {ratio:.6f} of the weights; " + check_cuts(
        module, example, names
    )


def check_hooks(model: nn.Module, module: Any, example: Example) -> str:
    """The model's layers are the members of its lists of modules. One without such lists has its children."""
    lists = [name for name, each in model.named_modules() if isinstance(each, nn.ModuleList)]
    outer = [name for name in lists if not any(name.startswith(other + ".") for other in lists)]
    names = [f"{name}.{child}" for name in outer for child, _ in model.get_submodule(name).named_children()]
    names += [name for name, _ in model.named_children() if not name.startswith(("anchor", "transform"))]
    seen = hooked(model, example, names)
    worst = max(difference(seen[name][0], reloaded(torch_cleave.prune(module, f"{name}#1"))(*example)) for name in seen)
    cuts = ["backbone"] if "backbone" in seen else list(seen)[:: len(seen) // 4 or 1]
    return f"{len(seen)} modules differ by {worst:.0e}; " + check_cuts(module, example, cuts)


@torch.no_grad()
def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    zoo = runpy.run_path(sys.argv[1], run_name="zoo")
    for name in sys.argv[2:] or zoo["ZOO"]:
        torch.manual_seed(0)
        model, example, forms = zoo["ZOO"][name]()
        model.eval()
        for form in [each for each in forms if each != "frozen"]:
            made = (
                torchscript.script(model) if form == "script" else torchscript.trace(model, example, check_trace=False)
            )
            check = check_vision if name in zoo["VISION"] else check_hooks
            print(f"{name}.{form}: {check(model, reloaded(made), example)}", flush=True)


if __name__ == "__main__":
    main()
