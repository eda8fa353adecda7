"""Finds the ATen operators whose results share memory with an input, or that write to one, without saying so.

usage: check_aliases.py

Each operator is called on a few guesses at valid arguments, in a process of its own. Those that alias or write in
secret are printed unless csrc/alias/operators.cpp names them. It exits with 1 if any is printed.
"""

import itertools
import os
import random
import re
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

KNOWN = (Path(__file__).parents[1] / "csrc/alias/operators.cpp").read_text()
KNOWN_BY_PATTERN = ("_cast_", "batch_norm")
# PyTorch's own tests and helpers. `cov` zeroes an input of one weighted observation, which is a fault and no promise.
LEFT_OUT = re.compile(r"_test_.*|_foobar|_nested_compute_contiguous_strides_offsets|cov")
MOST_CALLS = 150


def guesses(kind: str) -> list[Any]:
    """Values of a type that tend to leave an operator with nothing to do."""
    tensors = [torch.rand(shape) for shape in [(), (1,), (4,), (2, 2), (1, 2, 2), (1, 1, 2, 2), (1, 1, 2, 2, 2)]]
    tensors += [torch.tensor([4]), torch.tensor([2]), torch.rand(2, 2, dtype=torch.complex64), torch.rand(4) > 0.5]
    if kind.startswith("Optional["):
        return [None, None, *guesses(kind.removeprefix("Optional[").removesuffix("]"))[:3]]
    values: dict[str, list[Any]] = {
        "Tensor": tensors,
        "List[Tensor]": [[tensor] for tensor in tensors],
        "List[Optional[Tensor]]": [[], [None]],
        "int": [0, 1, -1, 2, 6],
        "List[int]": [[], [0], [1], [4], [0, 0], [1, 1], [2, 2], [2, 2, 2]],
        "float": [0.0, 1.0],
        "number": [0, 1],
        "bool": [False, True],
        "str": ["none", "ij", "ij->ji", "constant"],
        "Device": [torch.device("cpu")],
    }
    return values.get(kind, [])


def secrets_of(schema: Any) -> set[str]:
    namespace, name = schema.name.split("::")
    operator = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
    options = [
        [each.default_value] * 2 * each.has_default_value() + guesses(str(each.type)) for each in schema.arguments
    ]
    if not all(options):
        return set()
    found, chooser = set(), random.Random(0)
    first = next((each for each in options if tensors_in(each)), [None])
    for leading in itertools.islice(itertools.cycle(first), MOST_CALLS):
        values = [leading if each is first else chooser.choice(each) for each in options]
        named = dict(zip([each.name for each in schema.arguments], values, strict=True))
        unmarked = tensors_in([named[each.name] for each in schema.arguments if each.alias_info is None])
        before = [each.clone() for each in unmarked]
        try:
            positional = [named.pop(each.name) for each in schema.arguments if not each.kwarg_only]
            results = tensors_in(operator(*positional, **named))
        except Exception:
            continue
        if any(result.untyped_storage() is each.untyped_storage() for result in results for each in unmarked):
            found.add("aliases")
        if not schema.is_mutable and not all(old.equal(new) for old, new in zip(before, unmarked, strict=True)):
            return found | {"writes"}
    return found


def tensors_in(value: Any) -> list[torch.Tensor]:
    leaves = [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]
    return [each for each in leaves if each.layout == torch.strided]


def main() -> int:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    schemas = [each for each in torch._C._jit_get_all_schemas() if each.name.startswith("aten::")]
    schemas = [each for each in schemas if any("Tensor" in str(result.type) for result in each.returns)]
    schemas = [each for each in schemas if not each.is_mutable and each.returns[0].alias_info is None]
    unknown = 0
    for schema in schemas:
        name = schema.name.removeprefix("aten::")
        if f'"{name}"' in KNOWN or any(pattern in name for pattern in KNOWN_BY_PATTERN) or LEFT_OUT.fullmatch(name):
            continue
        if (child := os.fork()) == 0:  # Wild arguments crash some kernels.
            signal.alarm(5)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            if secrets := secrets_of(schema):
                print(f"{' and '.join(sorted(secrets))}: {schema}", flush=True)
            os._exit(100 if secrets else 0)
        unknown += os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 100
    print(f"{unknown} of {len(schemas)} operators keep a secret that Cleave does not know")
    return int(unknown > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # aten::from_file makes the files that it is given.
        sys.exit(main())
