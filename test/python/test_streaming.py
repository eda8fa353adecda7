"""Splits whose weights stay on the host or in a file. The oracle is the unsplit module, bit for bit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_cleave
import torchscript
from torch import nn
from torch_cleave import sim

WIDTH = 256
LAYER = 4 * WIDTH * WIDTH
CAP = 3 * LAYER + 64 * 1024
X = torch.randn(2, 4, WIDTH, generator=torch.Generator().manual_seed(0))
STREAM = {"devices": [f"sim:0={CAP}", "cpu"], "overflow": "stream"}
# Beside its staging memory, the host has room for two layers.
FROM_FILE = {"devices": [f"sim:0={CAP}", f"cpu={2**24 + 2 * LAYER + 64 * 1024}"], "overflow": "stream"}


class Net(nn.Module):
    def __init__(self, layers=8):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(layers))

    def forward(self, x):
        for at, layer in enumerate(self.layers):
            x = layer(x.transpose(0, 1)).tanh()  # For a strided input, the kernel depends on requires_grad.
            if at == 3 and x.size(-2) == 7:
                raise ValueError("seven")
        return x


@pytest.fixture
def model():
    class Own(Net):
        """Modules of one class share an executor. One that began with gradients gives other bits, also without them."""

    return torchscript.script(Own().eval())


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model.pt")
    return tmp_path / "model.pt"


def assert_equal(split, model):
    for _ in range(3):
        assert torch.equal(split(X), model(X))


def resident_bytes(path):
    """Of this process's mappings of a file."""
    total, inside = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        inside = line.endswith(str(path)) if "-" in line.split()[0] else inside
        total += 1024 * int(line.split()[1]) if inside and line.startswith("Rss:") else 0
    return total


@pytest.mark.parametrize("mode", ["plain", "cuda"])
@pytest.mark.parametrize("form", ["script", "trace", "frozen"])
def test_all_work_is_on_the_device_within_its_cap(model, form, mode):
    sim.set_mode(mode)
    model = model if form == "script" else torchscript.trace(Net().eval(), X)
    model = torchscript.freeze(model) if form == "frozen" else model
    device = {"device": "sim:0", "memory": CAP, "segments": False}
    split = torch_cleave.split(model, X, devices=[device, "cpu"], overflow="stream")
    sim.set_link(1e9)
    assert_equal(split, model)
    with torch.inference_mode():
        assert_equal(split, model)
    plan = torch_cleave.plan_of(split)
    assert {stage["device"] for stage in plan.stages} == {"sim:0"}
    assert sim.allocated_bytes(0) == plan.devices[0]["weight_bytes"] > 0
    assert plan.devices[0]["streamed_bytes"] >= 5 * LAYER and sim.peak_bytes(0) <= plan.devices[0]["peak_bytes"] <= CAP


class Guarded(nn.Module):
    """Runs its layers behind an early return, once or several times."""

    def __init__(self, trips):
        super().__init__()
        self.body, self.trips = nn.Sequential(*Net().layers), trips

    def forward(self, x):
        if x.size(0) == 0:
            return x
        for _ in range(self.trips):
            x = self.body(x)
        return x


class Twice(Guarded):
    def forward(self, x):
        if x.size(0) == 0:
            return x
        return self.body(self.body(x)) if self.trips == 2 else self.body(x)


@pytest.mark.parametrize(("kind", "trips"), [(Twice, 1), (Twice, 2), (Guarded, 3)])
def test_layers_stream_inside_a_branch_and_again_when_they_are_used_again(kind, trips):
    model = torchscript.script(kind(trips).eval())
    split = torch_cleave.split(model, X, **STREAM)
    assert_equal(split, model)
    device = torch_cleave.plan_of(split).devices[0]
    assert sim.peak_bytes(0) <= device["peak_bytes"] <= CAP and device["streamed_bytes"] >= trips * 5 * LAYER


def test_room_for_requests_in_flight_does_not_keep_weights_off_the_device(model):
    plan = torch_cleave.plan(model, X, devices=[f"sim:0={6 * LAYER}", "cpu"], overflow="stream", in_flight=4)
    assert plan.devices[0]["weight_bytes"] >= 3 * LAYER


def test_auto_streams_a_long_input_and_computes_a_short_one_on_the_host():
    model = torchscript.script(Net(16).eval())
    devices = [f"sim:0={8 * LAYER}", "cpu"]
    assert not torch_cleave.plan(model, torch.ones(1, 1, WIDTH), devices=devices).homes
    long = torch_cleave.plan(model, torch.ones(1, 200, WIDTH), devices=devices)
    assert long.homes and {stage["device"] for stage in long.stages} == {"sim:0"}
    assert not torch_cleave.plan(model, torch.ones(1, 200, WIDTH), devices=devices, overflow="compute").homes


def test_auto_looks_a_table_up_on_the_host_and_streams_the_rest():
    model = torchscript.script(nn.Sequential(nn.Embedding(1200, WIDTH), Net(16)).eval())
    ids = torch.randint(1200, (1, 200))
    split = torch_cleave.split(model, ids, devices=[f"sim:0={8 * LAYER}", "cpu"])
    plan = torch_cleave.plan_of(split)
    assert plan.modules == {"0": "cpu", "1": "sim:0"} and plan.homes and "0.weight" not in plan.homes
    assert torch.equal(split(ids), model(ids))


def test_a_changed_weight_shows_in_the_next_call(model):
    split = torch_cleave.split(model, X, **STREAM)
    assert_equal(split, model)
    other = torchscript.script(Net().eval())
    split.load_state_dict(other.state_dict())
    assert_equal(split, other)


@pytest.mark.filterwarnings("ignore:gradients are on")
def test_gradients_reach_the_weights_on_the_host(model):
    split = torch_cleave.split(model, X, **STREAM)
    with torch.enable_grad():
        for each in (split, model):
            each(X).sum().backward()
    for own, theirs in zip(split.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(own.grad.cpu(), theirs.grad)


def test_an_exception_leaves_no_copy_behind(model):
    split = torch_cleave.split(model, X, **STREAM)
    held = sim.allocated_bytes(0)
    sim.set_link(1e7)
    with pytest.raises(torch.jit.Error, match="seven"):
        split(torch.ones(1, 7, WIDTH))
    assert sim.allocated_bytes(0) == held
    sim.set_link(None)
    assert_equal(split, model)


@pytest.mark.parametrize("keys", [STREAM, FROM_FILE])
def test_the_file_is_right_in_stock_pytorch(path, keys, tmp_path):
    torch_cleave.save(path, tmp_path / "split.pt", torch_cleave.plan(path, X, **keys))
    code = """
import torch, torchscript
model, split = (torchscript.load(name, map_location="cpu") for name in ("model.pt", "split.pt"))
x = torch.randn(2, 4, 256)
assert all(torch.equal(split(x), model(x)) for _ in range(3))
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], cwd=tmp_path, check=True)


def test_a_placed_program_keeps_its_weights_on_the_host(tmp_path):
    model = nn.Sequential(*Net().layers).eval()
    plan = torch_cleave.plan(model, X, **STREAM)
    torch_cleave.save(model, tmp_path / "split.pt2", plan)
    placed = torch.export.load(tmp_path / "split.pt2").module()
    assert all(placed.get_parameter(name).is_cpu for name in plan.homes)
    torch.testing.assert_close(placed(X), model(X))


@pytest.mark.parametrize("route", ["split", "load"])
def test_weights_that_the_host_has_no_room_for_stay_in_the_file(model, path, route):
    split = torch_cleave.split(path, X, **FROM_FILE)
    if route == "load":
        torch_cleave.save(split, path := path.with_name("split.pt"))
        split = torch_cleave.load(path)
    host = torch_cleave.plan_of(split).devices[1]
    assert host["file_bytes"] >= 3 * LAYER and host["peak_bytes"] <= host["memory"]
    assert_equal(split, model)
    assert resident_bytes(path) == 0

    before = path.read_bytes()
    for name, home in torch_cleave.plan_of(split).homes.items():
        if home == "disk":
            for each in (split, model):
                each.state_dict()[name][0].add_(1)
    assert_equal(split, model)
    assert path.read_bytes() == before
    split.save(path)  # Over the file that it reads.
    assert_equal(split, model)
    assert_equal(torch_cleave.load(path), model)


def test_a_file_that_changes_gives_an_error_and_one_that_is_renamed_over_the_old_results(model, path):
    kept = path.with_name("kept.pt")
    os.link(path, kept)
    split = torch_cleave.split(path, X, **FROM_FILE)
    torchscript.script(Net().eval()).save(path.with_name("new.pt"))
    path.with_name("new.pt").replace(path)
    assert_equal(split, model)
    for change in (lambda: kept.write_bytes(path.read_bytes()), lambda: os.truncate(kept, 1000)):
        change()
        for use in (lambda: split(X), lambda: torch_cleave.save(split, path), lambda: split.save(path)):
            with pytest.raises((RuntimeError, torch_cleave.Error), match=r"model\.pt has changed"):
                use()


def test_a_file_that_is_overwritten_with_its_old_time_gives_an_error(path):
    split, before = torch_cleave.split(path, X, **FROM_FILE), path.stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(RuntimeError, match="has changed"):
        split(X)


def test_the_host_alone_runs_a_model_from_its_file(model, path):
    split = torch_cleave.split(path, X, devices=[f"cpu={CAP}"])
    assert_equal(split, model)
    assert resident_bytes(path) == 0


def test_a_model_in_memory_has_no_file_to_stay_in(model, path):
    with pytest.raises(torch_cleave.Error, match="path of its file"):
        torch_cleave.plan(model, X, devices=[f"sim:0={CAP}", f"cpu={LAYER}"], overflow="stream")
    with pytest.raises(torch_cleave.Error, match="path of its file"):
        torch_cleave.apply(model, torch_cleave.plan(path, X, **FROM_FILE))


def test_a_home_can_be_edited(model):
    plan = torch_cleave.plan(model, X, devices=["sim:0"])
    revised = torch_cleave.revise(model, plan.moved(homes={"layers.2": "CPU", "layers.5.weight": "cpu"}))
    assert revised.homes == dict.fromkeys(["layers.2.bias", "layers.2.weight", "layers.5.weight"], "cpu")
    assert revised.devices[0]["streamed_bytes"] == 2 * LAYER + 4 * WIDTH
    assert_equal(torch_cleave.apply(model, revised), model)
    assert not torch_cleave.revise(model, revised.moved(homes={"layers": "sim:0"})).homes
    with pytest.raises(torch_cleave.Error, match=r"nearest are: layers\.2\.weight"):
        torch_cleave.revise(model, plan.moved(homes={"layers.2.wieght": "cpu"}))
    streamed = torch_cleave.plan(model, X, **STREAM)
    with pytest.raises(torch_cleave.Error, match="sim:0 would need"):
        torch_cleave.revise(model, streamed.moved(homes={"": "sim:0"}))


def test_the_views_and_the_schema_have_the_fetches(model):
    plan = torch_cleave.plan(model, X, **STREAM)
    keys = json.loads(plan.to_json())
    pytest.importorskip("jsonschema").validate(
        keys, json.loads((Path(__file__).parents[2] / "schemas/plan.schema.json").read_text())
    )
    assert plan.objective["value"] == pytest.approx(keys["stages"][0]["time"])
    assert "streams" in str(plan) and "bottleneck: the link to sim:0" in str(plan)
    weight = next(iter(plan.homes))
    assert f"offloaded to cpu: {weight}" in plan.explain(weight) and "streamed, with" in plan.explain()
    events = json.loads(plan.to_trace())["traceEvents"]
    sent = sum(each["args"]["bytes"] for each in events if each.get("cat") == "fetch")
    waited = sum(each["dur"] for each in events if each.get("cat") == "wait")
    assert sent == plan.devices[0]["streamed_bytes"]
    assert waited == pytest.approx(1e6 * sum(node.get("wait", 0) for node in keys["nodes"]), rel=1e-3)


def test_a_device_map_offloads_as_in_accelerate(model, path):
    device_map = {"layers.0": 0, "layers.1": "disk"} | {f"layers.{at}": "cpu" for at in range(2, 8)}
    split = torch_cleave.split(path, X, devices=[f"sim:0={CAP}"], device_map=device_map)
    plan = torch_cleave.plan_of(split)
    assert {stage["device"] for stage in plan.stages if "linear" in str(stage["nodes"])} == {"sim:0"}
    assert (plan.homes["layers.1.weight"], plan.homes["layers.7.bias"]) == ("disk", "cpu")
    assert_equal(split, model)
    assert torch_cleave.to_accelerate(model, plan)["device_map"] == device_map
    everything = torch_cleave.revise(model, plan.moved(homes={"": "cpu"}))
    assert 0 in torch_cleave.to_accelerate(model, everything)["device_map"].values()  # Or the host would compute.
    del device_map["layers.1"]
    computed = torch_cleave.plan(model, X, devices=["sim:0"], device_map=device_map, overflow="compute")
    assert not computed.homes and computed.modules["layers.7"] == "cpu"


def test_stream_says_what_it_needs(model):
    with pytest.raises(torch_cleave.Error, match="list cpu as the last device"):
        torch_cleave.plan(model, X, devices=["sim:0"], overflow="stream")
    with pytest.raises(torch_cleave.Error, match="on disk, which is planned only by auto"):
        torch_cleave.plan(model, X, devices=["sim:0"], device_map={"": "disk"}, strategy="size_based")
    with pytest.raises(torch_cleave.Error, match="auto, stream, compute"):
        torch_cleave.plan(model, X, devices=["sim:0"], overflow="offload")


@pytest.mark.parametrize("mode", ["plain", "cuda"])
def test_requests_in_a_pipeline_run_together_and_fail_alone(model, mode):
    sim.set_mode(mode)
    devices = [{"device": "sim:0", "memory": CAP + LAYER, "segments": False}, "cpu"]
    split = torch_cleave.split(model, torch.ones(2, 7 + 1, WIDTH), devices=devices, overflow="stream", in_flight=4)
    inputs = [torch.randn(2, 7 if at == 5 else 4, WIDTH) for at in range(12)]
    sim.set_link(1e8)
    with torch_cleave.Pipeline(split, in_flight=8) as pipeline:
        for x, future in [(x, pipeline.submit(x)) for x in inputs]:
            if x.size(1) == 7:
                with pytest.raises(Exception, match="seven"):
                    future.result()
            else:
                assert torch.equal(future.result(), model(x))
        runs = [each for each in json.loads(pipeline.trace())["traceEvents"] if each["pid"] == 2 and each["ph"] == "X"]
    assert len({each["ts"] for each in runs}) < len(runs) == 12  # Those that run together start together.
    assert sim.peak_bytes(0) <= CAP + LAYER
