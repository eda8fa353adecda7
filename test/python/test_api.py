import copy
import json
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_cleave
import torchscript
from _torch_cleave_native import PACKAGE
from torch import Tensor, nn
from torch.testing import assert_close

TWO_SIMS = [{"device": "sim:0", "memory": "24KiB"}, "sim:1=24KiB"]


class Net(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.a, self.norm, self.b = nn.Linear(64, width), nn.BatchNorm1d(width), nn.Linear(width, 64)

    def forward(self, x: Tensor, shift: Tensor | None = None, scale: float = 1.0):
        y = self.b(self.norm(self.a(x)).relu()) * scale
        return y if shift is None else y + shift

    @torch.jit.export
    def encode(self, x: Tensor):
        return self.a(x)


def scripted(width=64):
    return torchscript.script(Net(width).eval())


def devices_of(module):
    return {str(parameter.device) for parameter in module.parameters()}


def python(code, **options):
    return subprocess.run([sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True, **options)


def test_the_operators_need_only_load_library():
    done = python(f"""
import sys, torch, torchscript
torch.ops.load_library({str(PACKAGE / "lib/libcleave.so")!r})
model = torchscript.script(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)))
x, config = torch.randn(2, 64), {json.dumps({"devices": TWO_SIMS})!r}
plan = torch.ops.cleave.plan(model, (x,), config)
for result in [torch.ops.cleave.apply(model, plan), torch.ops.cleave.split(model, (x,), config)]:
    assert str(result.forward.graph).count("prim::CallFunction") == 2
    assert torch.equal(result.forward(x), model(x))
assert "torch_cleave" not in sys.modules
""")
    assert done.returncode == 0, done.stderr


def test_a_plan_survives_json_and_applies_to_a_file(tmp_path):
    model, x = scripted(), torch.randn(2, 64)
    plan = torch_cleave.plan(model, (x,), devices=TWO_SIMS, strategy="auto", objective="latency")
    assert torch_cleave.Plan.from_json(plan.to_json()) == plan == pickle.loads(pickle.dumps(plan))
    with pytest.raises(TypeError, match="from_json"):
        torch_cleave.Plan(plan.to_json())
    assert [stage["device"] for stage in plan.stages] == ["sim:0", "sim:1"]
    assert "2 stages" in str(plan)
    model.save(tmp_path / "model.pt")
    split = torch_cleave.apply(tmp_path / "model.pt", plan)
    assert devices_of(split) == {"sim:0", "sim:1"} and devices_of(model) == {"cpu"}
    assert torch_cleave.plan_of(split) == plan and torch_cleave.plan_of(model) is None
    assert_close(split(x, scale=3.0), model(x, scale=3.0))


def test_python_and_the_command_make_the_same_plan(cleave, tmp_path):
    model = torchscript.trace(Net().eval(), torch.randn(2, 64))
    model.save(tmp_path / "model.pt")
    plan = torch_cleave.plan(model, torch.randn(2, 64), devices=TWO_SIMS)
    expected = cleave("plan", "model.pt", "--input=2x64", "--device=sim:0=24KiB", "--device=sim:1=24KiB")
    assert json.loads(plan.to_json()) == expected


@pytest.mark.parametrize("make", [scripted, lambda: Net().eval()])
def test_an_example_may_be_keywords(make):
    model, keywords = make(), {"shift": torch.randn(64), "x": torch.randn(2, 64)}
    assert_close(torch_cleave.split(model, keywords, devices=TWO_SIMS)(**keywords), model(**keywords))


def test_containers_may_be_empty_or_mixed():
    class Gathers(nn.Module):
        def forward(self, maybe: list[Tensor | None], more: list[Tensor], named: dict[str, Tensor]):
            first = maybe[0]
            assert first is not None
            return first.sin() + len(more) + len(named)

    model, example = torchscript.script(Gathers()), ([torch.randn(3), None], [], {})
    assert_close(torch_cleave.split(model, example, devices=["sim:0"])(*example), model(*example))


def test_exporting_leaves_the_module_and_the_generator_alone():
    model, x = nn.Sequential(Net(), nn.Dropout()).train(), torch.randn(2, 64)
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    torch_cleave.split(model, (x,), devices=TWO_SIMS)
    assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), generator)


def test_methods_are_split_over_one_placement():
    model, x = scripted(), torch.randn(2, 64)
    split = torch_cleave.split(model, (x,), methods={"encode": (x,)}, devices=TWO_SIMS)
    assert "prim::CallFunction" in str(split.encode.graph)
    assert_close(split.encode(x), model.encode(x))


def test_a_split_is_a_drop_in_for_the_usual_calls(tmp_path):
    model, other, x = scripted(), scripted(), torch.randn(2, 64)
    split = torch_cleave.split(model, (x,), devices=["sim:8=24KiB", "sim:9=24KiB"])
    split.load_state_dict(other.state_dict())
    torch_cleave.save(split, tmp_path / "split.pt")
    for each in [split, copy.deepcopy(split), torchscript.freeze(split), torch_cleave.load(tmp_path / "split.pt")]:
        assert_close(each(x), other(x))
    assert_close(split.cpu()(x), other(x))
    assert not torch.equal(model(x), other(x))


def test_gradients_cross_the_devices():
    model, x = scripted(), torch.randn(2, 64)
    split = torch_cleave.split(model, (x,), devices=TWO_SIMS)
    with torch.enable_grad():
        split(x).sum().backward()
        model(x).sum().backward()
    assert_close(split.a.weight.grad.cpu(), model.a.weight.grad)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: torch_cleave.plan(scripted(), (x,), devices=["sim:0=1KiB"]), "one node does not fit"),
        (lambda x: torch_cleave.plan(scripted(), (x,), devices=[{"device": "cpu", "memroy": 1}]), "'memory'"),
        (lambda x: torch_cleave.plan(scripted(), (x,), devices=3), "must be an array"),
        (lambda x: torch_cleave.plan(scripted(), {"y": x}, devices=["cpu"]), "no argument 'y'"),
        (lambda x: torch_cleave.plan(scripted(), (object(),), devices=["cpu"]), "example"),
        (
            lambda x: torch_cleave.plan(Net(), (x[:, :3],), devices=["cpu"]),
            "cannot export Net",
        ),
        (lambda x: torch_cleave.plan(3, (x,), devices=["cpu"]), "an ExportedProgram or a path"),
        (lambda x: torch_cleave.load("missing.pt"), "missing.pt"),
        (lambda x: torch_cleave.Plan.from_json("{}"), "this is no plan"),
    ],
)
def test_errors_are_short_and_of_one_type(call, words):
    with pytest.raises(torch_cleave.Error, match=words) as caught:
        call(torch.randn(2, 64))
    assert len(str(caught.value).splitlines()) <= 6


class Endless(nn.Module):
    def forward(self, x: Tensor):
        while x.size(0) > 0:
            x = x + 1
        return x


def test_ctrl_c_stops_a_plan_that_would_never_end():
    def interrupt():
        # This runs only if the plan has let go of the GIL.
        while not any(thread.name.startswith("cleave") for thread in threading.enumerate()):
            time.sleep(0.01)
        time.sleep(0.2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    model = torchscript.script(Endless())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        torch_cleave.plan(model, (torch.ones(1),), devices=["cpu"])
    signal.signal(signal.SIGINT, previous)
    assert len(torch_cleave.plan(scripted(), (torch.randn(2, 64),), devices=TWO_SIMS).stages) == 2


def test_a_second_ctrl_c_leaves_no_plan_running(monkeypatch):
    real_call, asked, abandoned, workers = torch_cleave._ops.call, threading.Event(), threading.Event(), []

    def slow_to_start(name, *arguments):
        if name == "_plan_methods":
            workers.append(threading.current_thread())
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            asked.wait()
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            abandoned.wait()
        result = real_call(name, *arguments)
        if name == "_interrupt":
            asked.set()
        return result

    model = torchscript.script(Endless())
    monkeypatch.setattr(torch_cleave._ops, "call", slow_to_start)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        torch_cleave.plan(model, (torch.ones(1),), devices=["cpu"])
    signal.signal(signal.SIGINT, previous)
    abandoned.set()
    workers[0].join(60)
    assert not workers[0].is_alive()


def test_eight_threads_share_a_split_and_plan_their_own_models():
    model = scripted()
    shared = torch_cleave.split(model, (torch.randn(2, 64),), devices=TWO_SIMS)
    own = [scripted(56 + index) for index in range(8)]
    barrier = threading.Barrier(8)

    def work(index):
        inputs = [torch.randn(2, 64) for _ in range(30)]
        barrier.wait()
        with torch.no_grad():
            results = [(model, x, shared(x)) for x in inputs]
            barrier.wait()
            for x in inputs[:5]:
                results.append((own[index], x, torch_cleave.split(own[index], (x,), devices=TWO_SIMS)(x)))
        return results

    with ThreadPoolExecutor(8) as pool:
        for results in pool.map(work, range(8)):
            for original, x, result in results:
                assert_close(result, original(x))


def test_another_torch_gets_a_message_and_not_a_missing_symbol():
    done = python("import torch; torch.__version__ = '9.1.0+cpu'; import torch_cleave")
    assert "ImportError: torch_cleave was built for torch" in done.stderr and "9.1.0+cpu is installed" in done.stderr


def test_autocast_is_refused():
    class Mixed(nn.Module):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return x @ x

    with pytest.raises(torch_cleave.Error, match="uses autocast"):
        torch_cleave.split(torchscript.script(Mixed()), torch.ones(2, 2), devices=["sim:0"])


def test_a_split_inside_another_module_saves(tmp_path):
    model, x = torchscript.script(nn.Linear(2, 2)), torch.ones(1, 2)
    outer = torchscript.script(nn.Sequential(torch_cleave.split(model, x, devices=["sim:0"]), nn.Tanh()))
    torch_cleave.save(outer, tmp_path / "outer.pt")
    assert torch.equal(torchscript.load(tmp_path / "outer.pt", map_location="cpu")(x), model(x).tanh())
