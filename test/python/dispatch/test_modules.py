"""`dispatch` of modules that are not transformers'. The oracle is the original."""

import copy
import dataclasses

import pytest
import torch
import torch_cleave
import torch_cleave.sim
from exporting import Lambda
from torch import nn, randn
from torch.testing import assert_close
from torch_cleave._dispatch import graphs

TWO = ["sim:0=100KiB", "sim:1=100KiB"]


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    all: torch.Tensor | None
    rows: int


class Net(nn.Module):
    """Each of its layers has 64.5 KiB."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(128, 128), nn.Linear(128, 128)
        self.register_buffer("calls", torch.zeros(()))
        self.scale = 2

    def forward(self, x, shift=None, *, with_all=False):
        self.calls.add_(1)
        y = self.second(self.first(x).relu()) * self.scale
        y = y if shift is None else y + shift
        return Scores(y.amax(1), y if with_all else None, x.shape[0])

    def predict(self, x):
        return self(x).best.tolist(), self.first(x)


@pytest.fixture
def net():
    model = Net().eval()
    return model, torch_cleave.dispatch(model, randn(4, 128), devices=TWO)


def assert_same(found, expected):
    assert type(found) is type(expected)
    assert_close(vars(found), vars(expected))


def test_it_is_the_model_on_the_devices_and_the_original_stays(net):
    model, dispatched = net
    assert isinstance(dispatched, Net) and type(dispatched).__name__ == "Net" and dispatched.scale == 2
    assert {str(each.device) for each in dispatched.parameters()} == {"sim:0", "sim:1"}
    assert_close(dispatched.state_dict(), model.state_dict(), check_device=False)
    x = randn(3, 128)
    found = dispatched.predict(x)
    assert (model.calls, dispatched.calls.cpu()) == (0, 1) and "forward" not in vars(model)
    assert all(each.is_cpu and each.requires_grad for each in model.parameters())
    assert_close(found, model.predict(x))
    assert len(torch_cleave.plan_of(dispatched).stages) >= 2 and "<html" in torch_cleave.plan_of(dispatched).to_html()


def test_other_keywords_and_sizes_run_over_the_same_weights(net):
    model, dispatched = net
    held = [torch_cleave.sim.allocated_bytes(index) for index in range(2)]
    for args, kwargs in [
        ((randn(1, 128),), {}),
        ((randn(9, 128), 0.5), {}),
        ((), {"with_all": True, "x": randn(128, 2).t(), "shift": randn(128)}),
    ]:
        assert_same(dispatched(*args, **kwargs), model(*args, **kwargs))
    assert [torch_cleave.sim.allocated_bytes(index) for index in range(2)] == held


def test_a_call_that_does_not_fit_or_passes_a_limit_is_refused_before_it_allocates():
    limited = torch_cleave.dispatch(Net(), randn(2, 128), devices=TWO, max_batch=8)
    free = torch_cleave.dispatch(Net(), randn(2, 128), devices=TWO)
    assert len(limited(randn(8, 128)).best) == 8
    torch_cleave.sim.reset_peaks()
    with pytest.raises(torch_cleave.Error, match=r"needs 9 rows.*max_batch is 8"):
        limited(randn(9, 128))
    with pytest.raises(torch_cleave.Error, match="does not fit beside"):
        free(randn(1000, 128))
    assert all(torch_cleave.sim.peak_bytes(index) == torch_cleave.sim.allocated_bytes(index) for index in range(2))


def test_a_branch_on_sizes_gets_a_graph_for_each_side_and_their_number_is_bounded(monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 2)
    model = Lambda(lambda self, x: self.a(x) * len(x), a=nn.Linear(4, 4))
    dispatched = torch_cleave.dispatch(model, randn(2, 4), devices=["sim:0"])
    for x in [randn(rows, 4) for rows in (3, 4, 5, 2, 3)]:
        assert_close(dispatched(x), model(x))
    assert len(dispatched._cleave_runner.graphs.all) == 3  # The plan's own, and two more.


def test_changes_to_the_model_are_followed():
    model = nn.Sequential(
        Net(), Lambda(lambda self, it: it.best + self.training + self.options["shift"], options={"shift": 0})
    )
    dispatched, x = torch_cleave.dispatch(model, randn(4, 128), devices=TWO), randn(4, 128)
    state = nn.Sequential(Net()).state_dict()
    for change in [
        lambda each: each.eval(),
        lambda each: setattr(each[0], "scale", 3),
        lambda each: each[0].first.register_forward_hook(lambda module, inputs, output: -output),
        lambda each: each.load_state_dict(state),
        lambda each: setattr(each[0].second, "bias", nn.Parameter(torch.ones(128))),
        lambda each: setattr(each[0].second.bias, "data", -torch.ones(128)),
        lambda each: each[1].options.update(shift=5),
    ]:
        change(model), change(dispatched)
        assert_close(dispatched(x), model(x))


def test_weights_on_the_host_are_shared_until_something_writes_to_them():
    model, ids = nn.Sequential(nn.Embedding(4, 4, max_norm=0.1), nn.Linear(4, 4)), torch.arange(4)
    dispatched, other = torch_cleave.dispatch(model, ids, devices=["cpu"]), copy.deepcopy(model)
    before, new = copy.deepcopy(model.state_dict()), nn.Linear(4, 4).state_dict()
    assert dispatched[1].weight.data_ptr() == model[1].weight.data_ptr()
    dispatched[1].load_state_dict(new), other[1].load_state_dict(new)
    assert_close(dispatched(ids), other(ids))
    assert_close(model.state_dict(), before)


def test_changes_to_arguments_reach_the_caller():
    def changes(self, x, log):
        log["seen"].append(x.add_(1).sum())
        del log["old"]
        return x

    dispatched = torch_cleave.dispatch(Lambda(changes), (randn(2, 3), {"seen": [], "old": 1}), devices=["sim:0"])
    x, seen = torch.zeros(3, 2).t(), []
    log = {"seen": seen, "old": 1}
    assert dispatched(x, log) is x
    assert_close((x, log), (torch.ones(2, 3), {"seen": [torch.tensor(6.0)]}), check_stride=False)
    assert log["seen"] is seen


def test_gradients_reach_the_inputs():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), randn(2, 4, requires_grad=True)
    dispatched = torch_cleave.dispatch(model, x, devices=["sim:0"])
    with torch.enable_grad():
        assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (dispatched, model)))


def test_a_pipeline_takes_it(net):
    model, dispatched = net
    requests = [{"x": randn(3, 128)}, {"x": randn(2, 128), "with_all": True}, {"x": randn(4, 128)}]
    with torch_cleave.Pipeline(dispatched) as pipeline:
        for future, request in [(pipeline.submit(each), each) for each in requests]:
            assert_same(future.result(), model(**request))
        assert pipeline.counters()[0].requests == 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda it: it.half(), "cannot be moved"),
        (copy.deepcopy, "cannot be copied"),
        (lambda it: torch_cleave.split(it, randn(2, 128), devices=TWO), "dispatched already"),
        (lambda it: torch_cleave.save(it, "unused.pt"), "only a decoder"),
        (lambda it: it(randn(2, 128), {1}), "has a set among"),
        (lambda it: torch.autocast("cpu")(it.forward)(randn(2, 128)), "under autocast"),
        (lambda _: torch_cleave.dispatch(Net(), devices=TWO), "needs an example"),
        (lambda _: torch_cleave.dispatch(Net(), randn(2, 128), devices=TWO, max_length=8), "max_length counts tokens"),
        (lambda _: torch_cleave.dispatch(Net(), randn(2, 128), devices=TWO[:1]), 'add "cpu" to the devices'),
    ],
)
def test_misuse_is_named(net, misuse, message):
    with pytest.raises(torch_cleave.Error, match=message):
        misuse(net[1])
