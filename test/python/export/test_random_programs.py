"""Random programs with views, writes and control flow, under random placements. The oracle is `program.module()`.

CLEAVE_EXPORT_SEEDS=FIRST:END tries other seeds.
"""

import copy
import os
import random

import pytest
import torch
import torch_cleave
from exporting import assert_same_call, export, random_devices
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.testing import assert_close

# Each takes and gives tensors of n x 4. `{x}` and `{y}` are earlier ones, and `{layer}` is a linear layer.
PURE = [
    "{layer}({x})",
    "{x} * 0.5 + {y}",
    "torch.where({x} > 0, {x}, {y}).tanh()",
    "{x} + self.state",
    "torch.cat([{x}[:, 2:], {y}[:, :2]], 1)",
    "{x} / {x}.shape[0] + torch.arange(4)",
    "{x} + {y}[{y} > 0].sum()",
]
VIEWS = ["{x}[:]", "{x}.t().t()", "{x}.unsqueeze(0)[0]", "{x}.detach()", "{x}.contiguous()", "{x}.float()"]
WRITES = ["{x}.relu_()", "{x}.add_({y}.clone())", "{x}.copy_({y} * 2)", "{x} + self.state.add_({y}.mean(0))"]
STATEMENTS = ["{x}[:, 1] = 3", "{x}[0].neg_()", "self.state.mul_(0.5)", "{x}.split(2, 1)[1].add_(1)"]
CONTROL = [
    "torch.cond({x}.sum() > 0, lambda a, b: {layer}(a), lambda a, b: (a * b).contiguous(), ({x}.clone(), {y}.clone()))",
    "while_loop(lambda i, a: i < 2, lambda i, a: (i + 1, {layer}(a).sin()), (torch.tensor(0), {x} * 1))[1] + {y}",
    "scan(lambda h, row: ({layer}(h + row).tanh(), h - row), torch.zeros(4), {x}.clone())[1]",
    "map_rows(lambda row: {layer}(row) * row, {x}.clone())",
]


def random_source(rng):
    names, lines = ["x", "y"], ["def forward(self, x, y):"]
    for at in range(rng.randint(4, 12)):
        kind = rng.choices([PURE, VIEWS, WRITES, STATEMENTS, CONTROL], [8, 4, 4, 3, 1])[0]
        code = rng.choice(kind).format(x=rng.choice(names), y=rng.choice(names), layer=f"self.l{rng.randrange(3)}")
        if kind is not STATEMENTS:
            names.append(f"v{at}")
            code = f"v{at} = {code}"
        lines.append(f"    {code}")
    return "\n".join([*lines, f"    return {names[-1]}, {rng.choice(names)}, {rng.choice(names)} + 1"])


def build(source):
    scope = {"torch": torch, "while_loop": while_loop, "scan": scan, "map_rows": map_rows}
    exec(source, scope)
    model = type("Random", (nn.Module,), {"forward": scope["forward"]})()
    for at in range(3):
        model.add_module(f"l{at}", nn.Linear(4, 4))
    model.register_buffer("state", torch.randn(4))
    return model.requires_grad_(False).eval()


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("CLEAVE_EXPORT_SEEDS", "0:16").split(":"))))
def test_both_outputs_equal_the_program_and_keep_its_conditions(seed, tmp_path):
    rng = random.Random(seed)
    source = random_source(rng)
    print(source)
    torch.compiler.reset()
    rows = [{0: torch.export.Dim("rows", min=2, max=8)}] * 2
    program = export(build(source), torch.randn(5, 4), torch.randn(5, 4), dynamic=rows)
    if rng.random() < 0.25:
        program = program.run_decompositions({})
    plan = torch_cleave.plan(program, devices=random_devices(seed))
    outputs = [torch_cleave.apply(program, plan)]
    try:
        torch_cleave.save(program, tmp_path / "split.pt2", plan)
        outputs.append(torch.export.load(tmp_path / "split.pt2").module())
    except torch_cleave.Error as error:
        assert "that runs on both" in str(error)

    for output in outputs:
        expected = copy.deepcopy(program.module())
        for n in (5, 2, 8):
            assert_same_call(output, expected, torch.randn(n, 4), torch.randn(n, 4))
        assert_close(output.state.cpu(), expected.state, rtol=0, atol=0)
    for shapes in [((9, 4), (9, 4)), ((3, 4), (4, 4)), ((3, 4), (3, 1))]:
        with pytest.raises(torch.jit.Error, match="exported for"):
            outputs[0](*map(torch.ones, shapes))
