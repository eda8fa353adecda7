"""An nn.Module is exported by Cleave itself. The oracle is the module."""

import copy
import dataclasses
import math
import threading

import pytest
import torch
import torch_cleave
from exporting import Lambda, assert_same_call
from torch import nn, ones, randn
from torch.testing import assert_close

SIM = ["sim:0"]


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


@pytest.mark.parametrize("example", [(1, 1, 8), (4, 5, 8)])
def test_sizes_are_dynamic_down_to_one(example):
    model = layers()
    split = torch_cleave.split(model, randn(example), devices=SIM)
    for x in [randn(1, 1, 8), randn(7, 2, 8)]:
        assert_close(split(x), model(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x + 1 if len(x) > 1 else x - 1,
        lambda self, x: x + 1 if x.shape[0] == 1 else x - 1,
        lambda self, x: x.squeeze().sum(0) * x.squeeze().dim(),
        lambda self, x: x.squeeze(0)[0] * x.squeeze(0).shape[0],
        lambda self, x: (x + ones(4, 1)).shape[0] * x,
        lambda self, x: x[:2] * x[:2].shape[0],
        lambda self, x: torch.stack([row * at for at, row in enumerate(x)]),
    ],
)
@pytest.mark.parametrize("rows", [1, 4])
def test_another_size_gives_the_right_result_or_raises(function, rows):
    model = Lambda(function)
    split = torch_cleave.split(model, randn(rows, 3), devices=SIM)
    for x in [randn(each, 3) for each in (4, 1, 2, 0, 5)]:
        try:
            result = split(x)
        except (torch.jit.Error, RuntimeError):
            assert len(x) != rows
        else:
            assert_close(result, model(x))


def test_examples_that_take_different_branches_are_refused():
    model = Lambda(lambda self, x: x + 1 if x.shape[0] > 2 else x - 1)
    with pytest.raises(torch_cleave.Error, match="at least 3"):
        torch_cleave.split(model, examples=[ones(2), ones(4)], devices=SIM)


def test_dynamic_shapes_say_otherwise_and_the_plan_remembers_them():
    model, x, shapes = layers(), randn(4, 8), [{0: torch.export.Dim("batch", max=6)}]
    plan = torch_cleave.plan(model, x, devices=["sim:0", "sim:1"], dynamic_shapes=shapes)
    stored = torch_cleave.Plan.from_json(plan.to_json())
    moved = torch_cleave.revise(model, plan.moved({"2": "sim:1"}))
    for split in [torch_cleave.apply(model, moved), torch_cleave.apply(model, stored, dynamic_shapes=shapes)]:
        assert_close(split(x), model(x))
        with pytest.raises(torch.jit.Error, match="at most 6"):
            split(randn(7, 8))


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)

    def forward(self, x, skipped=None, more=(), mode="sum", scale=1.0):
        return self.a(x) * scale + (sum(more) if mode == "sum" else 0)

    def twice(self, x):
        return self.forward(self.forward(x))


def test_a_stored_plan_applies_to_the_module_and_saves_it(tmp_path):
    model, x = Keywords(), randn(2, 8)
    keywords = {"more": [randn(8), randn(8)], "mode": "sum", "scale": 2.0}
    plan = torch_cleave.plan(model, {"x": x, **keywords}, methods={"twice": x}, devices=SIM)
    plan = torch_cleave.Plan.from_json(plan.to_json())
    assert torch_cleave.revise(model, plan) == plan
    torch_cleave.save(model, tmp_path / "split.pt", plan)
    for split in [torch_cleave.apply(model, plan), torch_cleave.load(tmp_path / "split.pt")]:
        assert_close([split(x, **keywords), split.twice(x)], [model(x, **keywords), model.twice(x)])


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: int


torch.export.register_dataclass(Batch)


def test_a_dataclass_is_a_dict_of_its_fields():
    model, batch = Lambda(lambda self, batch: Batch(batch.x * batch.scale, 1)), Batch(randn(3), 2)
    plan = torch_cleave.plan(model, (batch,), devices=SIM)
    with pytest.raises(torch_cleave.Error, match="give the example"):
        torch_cleave.apply(model, plan)
    assert_close(torch_cleave.apply(model, plan, example=(batch,))(vars(batch)), vars(model(batch)))


def test_the_module_its_example_and_the_generator_stay_as_they_were():
    def changes_all(self, x):
        self.last = self.norm(x.add_(torch.rand(8)))
        self.plain.add_(1)
        return self.last + self.plain

    model, x = Lambda(changes_all, norm=nn.BatchNorm1d(8), last=None), randn(4, 8)
    model.plain = ones(1)
    before = copy.deepcopy((model.state_dict(), model.plain, x, torch.get_rng_state()))
    split = torch_cleave.split(model, x, devices=SIM)
    assert_close((model.state_dict(), model.plain, x, torch.get_rng_state()), before)
    assert_close(split.state_dict(), before[0], check_device=False)
    assert model.last is None and "training" not in vars(nn.Module)


def test_a_change_of_mode_works_where_the_model_does_not_ask_for_it():
    model, x = layers().train(), randn(2, 8)
    assert_close(torch_cleave.split(model, x, devices=SIM).eval()(x), model(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x * 2 if self.training else x,
        lambda self, x: torch.cond(x.sum() > 0, lambda y: y * (1 + self.training), torch.sin, (x,)),
    ],
)
def test_a_change_of_mode_raises_where_the_model_asks_for_it(function):
    split = torch_cleave.split(nn.Sequential(Lambda(function)), ones(2), devices=SIM)
    assert_close(split(ones(2)), 2 * ones(2))
    with pytest.raises(torch.jit.Error, match=r"eval\(\) before"):
        split.eval()(ones(2))


def counts_calls(self, x):
    self.state += 1
    return x * self.state


def remembers(self, x):
    self.state = x if self.state is None else x + self.state
    return self.state


def keeps_a_tuple(self, x):
    self.state = (self.state[0] + x,)
    return self.state[0]


def counts_in_a_dict(self, x):
    self.state["calls"] += 1
    return x * self.state["calls"]


def counts_by_a_list(self, x):
    self.state.append(x)
    return x * len(self.state)


def adds_an_attribute(self, x):
    self.state_too = x + getattr(self, "state_too", 0)
    return self.state_too


@pytest.mark.parametrize(
    ("function", "state"),
    [
        *[(counts_calls, 0), (remembers, None), (remembers, ones(2)), (keeps_a_tuple, (ones(2),))],
        *[(counts_in_a_dict, {"calls": 0}), (counts_by_a_list, []), (adds_an_attribute, None)],
    ],
)
def test_state_outside_buffers_is_refused(function, state):
    model = nn.Sequential(Lambda(function))
    model[0].state = state
    with pytest.raises(torch_cleave.Error, match=r"replaces 0\.state.*\n.*buffer"):
        torch_cleave.split(model, ones(2), devices=SIM)


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.seen, self.lock = layers(), {}, threading.Lock()
        self.body[0].register_forward_hook(lambda module, inputs, output: self.seen.update(first=output))

    def forward(self, x):
        return self.body(x) + self.seen["first"]


def needs_no_grad(self, x):
    first, second = self.a(x).chunk(2, 1)
    return first.mul_(2) + second


@pytest.mark.parametrize(
    "make",
    [
        Features,
        lambda: nn.utils.spectral_norm(nn.Linear(8, 8)).eval(),
        lambda: Lambda(needs_no_grad, a=nn.Linear(8, 8)),
        lambda: Lambda(lambda self, x: x.contiguous().view(-1).add_(1)),
        lambda: Lambda(lambda self, x: x[: math.ceil(x.shape[0] * 0.5)]),
        lambda: Lambda(lambda self, x: x.sin() if torch.is_grad_enabled() and self.training else x.cos()).eval(),
    ],
)
def test_hooks_locks_strides_and_grad_modes_give_the_modules_result(make):
    model, x = make(), randn(8, 4).t()
    model(randn(4, 8))
    assert_same_call(torch_cleave.split(model, randn(4, 8), devices=["cpu"]), model, x)


def test_recurrent_layers_hooks_and_inference_mode_are_no_obstacle():
    with torch.inference_mode():
        model = Lambda(lambda self, x: self.out(self.lstm(x)[0]), lstm=nn.LSTM(8, 8), out=nn.Linear(8, 8)).eval()
        model.register_forward_hook(lambda module, inputs, output: output * 2)
        split, x = torch_cleave.split(model, randn(5, 2, 8), devices=["cpu"]), randn(5, 3, 8)
        assert_close(split(x), model(x))


@pytest.mark.parametrize(
    ("function", "example", "message"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, ones(2), "data-dependent.*test_capture.py:.*\n.*torch.cond"),
        (lambda self, x: x * torch.is_grad_enabled(), ones(2), "depends on torch.is_grad_enabled"),
        (lambda self, x: setattr(x, "data", x + 1), ones(2), "assigns to a tensor's data"),
        (lambda self, x: x @ ones(3, 3), ones(2), "cannot export Lambda: .*\n.*check the example"),
        (lambda self, x: object(), ones(2), "cannot export Lambda: .*object.*\n"),
    ],
)
def test_a_model_that_cannot_be_exported_gets_the_cause_and_a_remedy(function, example, message):
    with pytest.raises(torch_cleave.Error, match=message) as raised:
        torch_cleave.plan(Lambda(function), example, devices=SIM)
    assert len(str(raised.value).splitlines()) == 2


def test_a_missing_or_wrong_example_is_named():
    with pytest.raises(torch_cleave.Error, match="missing a required argument: 'x'"):
        torch_cleave.plan(Keywords(), devices=SIM)
    with pytest.raises(torch_cleave.Error, match="takes an example"):
        torch_cleave.prune(Keywords(), "a")
