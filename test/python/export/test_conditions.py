"""An input outside the conditions of an export raises, with the argument and the condition."""

import pytest
import torch
import torch_cleave
import torchscript
from exporting import Lambda, export
from torch import nn, ones
from torch.export import Dim
from torch.testing import assert_close


class Joins(nn.Module):
    def forward(self, x, y, z, steps, flag, name):
        return x.sum() + y.sum() * steps + z.sum() * flag + len(name)


@pytest.fixture(scope="module")
def joins(tmp_path_factory):
    """A split, after saving and loading, for x[n, 4], y[n] and z[2n + 1], with n from 3 to 9."""
    n, path = Dim("n", min=3, max=9), tmp_path_factory.mktemp("joins") / "split.pt"
    program = export(Joins(), ones(5, 4), ones(5), ones(11), 2, True, "a", dynamic=[{0: n}, {0: n}, {0: 2 * n + 1}])
    torch_cleave.save(torch_cleave.split(program, devices=["sim:0"]), path)
    return torchscript.load(path)


def arguments(n, **changes):
    return {"x": ones(n, 4), "y": ones(n), "z": ones(2 * n + 1), "steps": 2, "flag": True, "name": "a"} | changes


@pytest.mark.parametrize("n", [3, 6, 9])
def test_inputs_inside_the_conditions_work(joins, n):
    assert_close(joins(**arguments(n)), Joins()(**arguments(n)))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (arguments(2), r"x.size\(0\) is 2, .* at least 3"),
        (arguments(10), r"x.size\(0\) is 10, .* at most 9"),
        (arguments(4, x=ones(4, 5)), r"x.size\(1\) is 5, .* for 4"),
        (arguments(4, x=ones(4, 4, 1)), r"x.dim\(\) is 3, .* for 2"),
        (arguments(4, y=ones(5)), r"y.size\(0\) is 5, .* for 4, to go with x.size\(0\)"),
        (arguments(4, z=ones(8)), r"z.size\(0\) is 8, .* for 9"),
        (arguments(4, y=ones(4).double()), "y has another dtype than float32"),
        (arguments(4, steps=3), "steps is 3, .* for 2"),
        (arguments(4, flag=False), "flag is False, .* for True"),
        (arguments(4, name="bc"), "name is bc, .* for a"),
    ],
)
def test_inputs_outside_them_raise(joins, given, message):
    with pytest.raises(torch.jit.Error, match=message):
        joins(**given)


def test_a_branch_that_the_export_took_is_guarded():
    model = Lambda(lambda self, x: x + 1 if x.shape[0] % 3 == 0 and x.shape[0] != x.shape[1] else x - 1)
    split = torch_cleave.split(export(model, ones(6, 4), dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}]), devices=["sim:0"])
    assert_close(split(ones(9, 2)), model(ones(9, 2)))
    for x in [ones(7, 4), ones(6, 6)]:
        with pytest.raises(torch.jit.Error, match="exported for"):
            split(x)


def test_a_list_or_a_dict_with_other_items_raises():
    model = Lambda(lambda self, items, named: sum(items) + sum(named.values()))
    split = torch_cleave.split(export(model, [ones(1), ones(1)], {"a": ones(1)}), devices=["sim:0"])
    with pytest.raises(torch.jit.Error, match=r"has 3 items, .* for 2"):
        split([ones(1)] * 3, {"a": ones(1)})
    with pytest.raises(torch.jit.Error, match="lacks the key 'a'"):
        split([ones(1)] * 2, {"b": ones(1)})


def test_other_key_orders_and_strides_raise_where_they_matter():
    def split(function, example):
        return torch_cleave.split(export(Lambda(function), example), devices=["cpu"])

    with pytest.raises(torch.jit.Error, match="another order"):
        split(lambda self, named: torch.cat([*named.values()]), {"a": ones(1), "b": ones(1)})(
            {"b": ones(1), "a": ones(1)}
        )
    with pytest.raises(torch.jit.Error, match=r"stride\(0\) is 1"):
        split(lambda self, x: x.as_strided((2, 2), x.stride()), ones(3, 3))(ones(3, 3).t())


def test_an_example_outside_the_conditions_is_refused():
    with pytest.raises(torch_cleave.Error, match=r"size\(0\) is 3, .* for 2"):
        torch_cleave.plan(export(nn.Linear(4, 4), ones(2, 4)), ones(3, 4), devices=["cpu"])


def test_a_pruned_or_fused_module_keeps_the_conditions():
    model = nn.Sequential(Lambda(lambda self, x: x * x.shape[0] + 1), nn.Linear(4, 4)).eval()
    program = export(model, ones(2, 4))
    for module in [torch_cleave.prune(program, "0"), torch_cleave.fuse(program)]:
        with pytest.raises(torch.jit.Error, match=r"size\(0\) is 3"):
            module(ones(3, 4))


@pytest.mark.parametrize("training", [False, True])
def test_another_mode_raises(training):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).train(training)
    split = torch_cleave.split(export(model, ones(2, 4)), devices=["sim:0"])
    assert split.training == training
    with pytest.raises(torch.jit.Error, match="another mode"):
        split.train(not training)(ones(2, 4))
    x = torch.randn(2, 4)
    assert_close(split.train(training)(x), model(x))
