"""Exported programs, imported and split. The oracle is the model in eager mode."""

import copy
from typing import NamedTuple

import pytest
import torch
import torch_cleave
import torchscript
from exporting import Lambda, assert_same_call, export, random_devices
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.export import Dim
from torch.testing import assert_close

BATCH = [{0: Dim.DYNAMIC}]


@torch.library.custom_op("cleave_test::shifted", mutates_args=())
def shifted(x: torch.Tensor, by: float) -> torch.Tensor:
    return x + by


shifted.register_fake(lambda x, by: torch.empty_like(x))


def writes_through_views(self, x):
    y = self.a(x)
    y[:, :2].mul_(2)
    x.add_(1)
    self.state.add_(y.sum(0))
    return self.b(y) + self.state


def writes_unseen(self, x):
    y, z = self.a(x), self.b(x)
    nn.functional.dropout(y, training=False).add_(1)
    torch.einsum("ab->ba", y).mul_(2)
    torch._foreach_add_([z, self.state], 1)
    return y, z


def assigns_a_buffer(self, x):
    self.state = self.state + self.a(x).mean(0)
    return x + self.state


def has_no_grad(self, x):
    with torch.no_grad():
        y = self.a(x)
        self.state.add_(y.mean(0))
    return self.b(x) * y


def has_autocast(self, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = self.a(x).relu() @ self.b.weight
        with torch.autocast("cpu", enabled=False):
            z = self.b(x)
    return y, z


def counts(self, x):
    n = (x > 0).sum().item()
    torch._check(n >= 0)
    return torch.ones(n) * self.a(x).sum(), x[x > 0]


def loops(self, x):
    return while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, self.a(y).tanh()), (torch.tensor(0), x))[1]


def scans(self, x):
    return scan(lambda h, row: (self.a(h + row).tanh(), h * 2), torch.zeros(4), x)


MODELS = {
    "layers": lambda self, x: self.b(self.a(x).relu_()),
    "sizes": lambda self, x: self.a(x).reshape(x.shape[0] * 2, -1)[: x.shape[0] // 2] / x.shape[0] ** 0.5,
    "factories": lambda self, x: self.a(x) + torch.arange(x.shape[0])[:, None] + torch.tensor([1.0, 2, 3, 4]),
    "numbers": lambda self, x: (x.masked_fill(x > 0, -torch.inf), (x > 0) * True, 1 - x, x.long() // 2, x * 1j),
    "enums": lambda self, x: x[None, None].to(torch.bfloat16, memory_format=torch.channels_last),
    "lists": lambda self, x: (torch.cat(self.a(x).split(2, 1)[::-1], 1), x[torch.tensor([1, 0]), :], *x.max(1)),
    "bits": lambda self, x: self.a(x).view(torch.int32) & 255,
    "custom": lambda self, x: self.b(shifted(self.a(x), 2)),
    "cond": lambda self, x: torch.cond(x.sum() > 0, lambda y: self.a(y), lambda y: self.b(y) * 2, (x,)),
    "cond_on_size": lambda self, x: torch.cond(x.shape[0] > 3, torch.sin, torch.cos, (self.a(x),)),
    "map": lambda self, x: map_rows(lambda row: self.a(row).sin(), x),
    **{each.__name__: each for each in [writes_through_views, assigns_a_buffer, has_no_grad, has_autocast]},
    **{each.__name__: each for each in [counts, loops, scans, writes_unseen]},
}


def make(name):
    return Lambda(MODELS[name], a=nn.Linear(4, 4), b=nn.Linear(4, 4), state=torch.zeros(4)).eval()


def assert_acts_as(module, model):
    model = copy.deepcopy(model)
    for x in [torch.randn(5, 4), torch.rand(4, 4), -torch.rand(9, 4)]:
        assert_same_call(module, model, x)
    assert_close(module.state_dict(), model.state_dict(), check_device=False)


@pytest.mark.parametrize("name", MODELS)
def test_a_program_computes_the_same_from_memory_from_its_file_and_saved_as_torchscript(name, tmp_path):
    model = make(name)
    program = export(model, torch.randn(6, 4), dynamic=BATCH)
    torch.export.save(program, tmp_path / "model.pt2")
    assert_acts_as(torch_cleave.load(tmp_path / "model.pt2"), model)
    split = torch_cleave.split(program, devices=random_devices(name))
    torch_cleave.save(split, tmp_path / "split.pt")
    assert_acts_as(split, model)
    assert_acts_as(torchscript.load(tmp_path / "split.pt"), model)


@pytest.mark.parametrize("name", ["writes_through_views", "assigns_a_buffer", "has_autocast"])
def test_a_functional_program_writes_back_what_it_changes(name):
    model = make(name)
    program = export(model, torch.randn(6, 4), dynamic=BATCH).run_decompositions({})
    assert_acts_as(torch_cleave.split(program, devices=random_devices(name)), model)


def test_no_grad_blocks_keep_their_gradients():
    model, x = make("has_no_grad"), torch.randn(3, 4)
    split = torch_cleave.split(export(model, x), devices=["sim:0"])
    with torch.enable_grad():
        split(x).sum().backward()
        model(x).sum().backward()
    assert split.a.weight.grad is None
    assert_close(split.b.weight.grad.cpu(), model.b.weight.grad)


def test_an_assertion_of_the_model_still_raises():
    def checks(self, x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return x.log()

    split = torch_cleave.split(export(Lambda(checks), torch.ones(3)), devices=["sim:0"])
    assert_close(split(torch.ones(3)), torch.zeros(3))
    with pytest.raises(torch.jit.Error, match="x must be positive"):
        split(-torch.ones(3))


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor | None


def test_containers_and_keywords_keep_their_form(tmp_path):
    def nested(self, batch, *, scale):
        return {"pair": Pair(batch["x"] * scale, None), "all": [each + batch["n"] for each in batch["more"]]}

    model, batch = Lambda(nested), {"x": torch.randn(2), "n": 3, "more": [torch.randn(3), torch.randn(1)]}
    torch_cleave.save(torch_cleave.split(export(model, batch, scale=0.5), devices=["sim:0"]), tmp_path / "split.pt")
    result = torchscript.load(tmp_path / "split.pt")(batch, scale=0.5)
    assert_close(result, model(batch, scale=0.5))
    assert result["pair"]._fields == Pair._fields


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(2)))
        self.head.weight = self.table.weight
        self.unused = nn.Linear(2, 2)
        self.register_buffer("scale", torch.rand(8), persistent=False)

    def forward(self, ids):
        return self.head(self.blocks[0](self.blocks(self.table(ids) * self.scale)))


@pytest.fixture(params=["program", "file", "module"])
def tied(request, tmp_path):
    """The model, its example, and one of the forms in which Cleave takes it."""
    model, ids = Tied().eval(), torch.randint(50, (2, 5))
    if request.param == "file":
        torch.export.save(export(model, ids), tmp_path / "model.pt2")
        return model, ids, tmp_path / "model.pt2"
    return model, ids, model if request.param == "module" else export(model, ids)


def test_paths_names_and_ties_survive(tied):
    model, ids, source = tied
    split = torch_cleave.split(source, ids, devices=["sim:0", "sim:1"], pin={"blocks.1": "sim:1", "table": "sim:0"})
    assert torch_cleave.plan_of(split).modules["blocks.1"] == "sim:1"
    state = split.state_dict()
    assert state["blocks.1.0.weight"].device == torch.device("sim:1")
    assert state["head.weight"].data_ptr() == state["table.weight"].data_ptr()
    other = Tied().eval()
    other.scale = model.scale
    split.load_state_dict(other.state_dict())
    assert_close(split(ids), other(ids))


def test_pruning_takes_module_paths_and_second_calls(tied):
    model, ids, source = tied
    inner = model.blocks(model.table(ids) * model.scale)
    pruned = torch_cleave.prune(source, ["blocks", "blocks.0#2"], example=ids)
    assert_close(pruned(ids), (inner, model.blocks[0](inner)))
    assert_close(torch_cleave.prune(source, inputs="blocks", example=ids)(inner), model(ids))


def test_a_device_map_goes_in_and_comes_out(tied):
    _, ids, source = tied
    device_map = {"table": "sim:0", "head": "sim:0", "scale": "sim:0", "blocks": "sim:1", "unused": "sim:1"}
    plan = torch_cleave.plan(source, ids, devices=["sim:0=1MiB", "sim:1=1MiB"], device_map=device_map)
    assert plan.modules["blocks"] == "sim:1"
    assert torch_cleave.to_accelerate(source, plan)["device_map"]["blocks"] in (1, "sim:1")


def test_an_imported_program_holds_the_weights_and_no_copy():
    model = Tied().eval()
    imported = torch_cleave._modules.to_script(export(model, torch.randint(50, (2, 5))))
    assert imported.table.weight.data_ptr() == model.table.weight.data_ptr()


def test_a_model_without_weights_is_planned_and_the_plan_applies_to_one_with_them(tmp_path):
    def layers():
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval()

    x, devices = torch.randn(2, 64), ["sim:0=24KiB", "sim:1=24KiB"]
    with torch.device("meta"):
        empty = export(layers(), x.to("meta"))
    torch.export.save(empty, tmp_path / "empty.pt2")
    model = layers()
    for source in [empty, tmp_path / "empty.pt2"]:
        plan = torch_cleave.plan(source, devices=devices)
        assert plan.devices == torch_cleave.plan(export(model, x), devices=devices).devices
        assert_close(torch_cleave.apply(export(model, x), plan)(x), model(x))
        with pytest.raises(torch_cleave.Error, match="no data"):
            torch_cleave.apply(source, plan)


def test_a_program_is_fused_profiled_and_pipelined():
    model, x = Lambda(lambda self, x: (self.a(x) * 2 + 1).sigmoid(), a=nn.Linear(4, 4)).eval(), torch.randn(3, 4)
    program = export(model, x)
    fused = torch_cleave.fuse(program)
    assert len(torch_cleave.groups_of(fused)) == 1
    profile = torch_cleave.profile(program, devices=["sim:0"])
    with torch_cleave.Pipeline(torch_cleave.split(program, devices=["sim:0"], profile=profile)) as pipeline:
        assert_close([fused(x), pipeline.submit(x).result()], [model(x)] * 2)


def test_a_write_that_torchscript_would_lose_is_refused():
    def flips_bits(self, x):
        x.view(torch.int32).bitwise_xor_(1)
        return x + 1

    with pytest.raises(torch_cleave.Error, match="another dtype"):
        torch_cleave.plan(export(Lambda(flips_bits), torch.ones(3)), devices=["cpu"])
