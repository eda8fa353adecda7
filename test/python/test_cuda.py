"""Plans for CUDA, which are made on any machine. The simulated devices' CUDA mode stands in for a card."""

import json
from pathlib import Path

import pytest
import torch
import torch_cleave
import torchgen
import torchscript
from calls import Call
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch_cleave import sim

MIB = 2**20
CARD = "cuda:0=8GiB"


def traced(function, *inputs):
    return torchscript.trace(Call(function), inputs, check_trace=False)


def scripted(arguments, result):
    class Empty(nn.Module):
        pass

    module = torchscript.script(Empty())
    module.define(f"def forward(self, {arguments}):\n  return {result}\n")
    return module


def devices_of(plan):
    return {node: stage["device"] for stage in plan.stages for node in stage["nodes"]}


def layers(count, width):
    return torchscript.script(nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count))))


def test_cards_keep_a_reserve_and_share_the_headroom():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(500))).half()
    model, example = torchscript.script(model), torch.empty(8, 2048).half()
    plan = torch_cleave.plan(model, example, devices=[CARD, "cuda:1=8GiB"])
    assert len(plan.stages) == 1
    [first, _] = plan.devices
    assert first["weight_bytes"] == 500 * 8 * MIB and first["reserve"] == 8 * 2**30 // 12 + 512 * MIB
    assert first["peak_bytes"] > 250 * 20 * MIB  # Two weights share a segment.

    plan = torch_cleave.plan(model, example, devices=["cuda:0=5GiB", "cuda:1=5GiB"])
    assert len(plan.stages) == 2
    assert abs(plan.devices[0]["weight_bytes"] - plan.devices[1]["weight_bytes"]) <= 6 * 8 * MIB


def test_a_small_budget_is_all_for_tensors():
    [device] = torch_cleave.plan(layers(7, 1448), torch.ones(1, 1448), devices=["cuda:0=57MiB"]).devices
    assert device["reserve"] == 0 and "segment_bytes" not in device


def test_the_remedy_of_a_refusal_allows_for_the_reserve():
    with torch.device("meta"):
        model = layers(10, 8192)
    with pytest.raises(torch_cleave.Error, match="of reserve") as raised:
        torch_cleave.plan(model, torch.ones(1, 8192), devices=["cuda:0=2GiB"])
    more = int(str(raised.value).split("more (")[1].split()[0])
    assert torch_cleave.plan(model, torch.ones(1, 8192), devices=[f"cuda:0={2**31 + more}"]).stages


def test_a_plan_holds_the_allocators_segments():
    sim.set_mode("cuda")
    model, x = layers(6, 1448), torch.randn(300, 1448)  # Weights of just under 8 MiB.
    plan = torch_cleave.plan(model, x, devices=["sim:0"])
    sim.set_memory(0, plan.devices[0]["peak_bytes"] - plan.devices[0]["segment_bytes"])
    with pytest.raises(RuntimeError, match="out of memory"):
        torch_cleave.apply(model, plan)(x)
    sim.set_memory(0, plan.devices[0]["peak_bytes"])
    split = torch_cleave.apply(model, plan)
    assert_close(split(x), model(x))
    with torch_cleave.Pipeline(split, in_flight=1) as pipeline:  # Its streams have segments of their own.
        assert_close(pipeline.submit(x).result(), model(x))


@pytest.mark.parametrize("devices", [["sim:0", "cpu"], ["sim:0"]])
def test_what_cuda_has_no_kernel_for_runs_on_the_host(devices):
    sim.set_mode("cuda")
    x = torch.randn(8, 8) * 5
    eager = Call(lambda x: (torch.histogram(x.relu(), 4)[0], x.long() @ x.long().t(), x @ x))
    model = torchscript.trace(eager, x)
    with pytest.raises(NotImplementedError, match="no kernel"):
        eager(x.to("sim:0"))
    split = torch_cleave.split(model, x, devices=devices)
    assert_close(split(x), model(x))
    where = devices_of(torch_cleave.plan_of(split))
    assert [where[name] for name in ("aten::histogram", "aten::matmul", "aten::matmul#2")] == ["cpu", "cpu", "sim:0"]


def test_the_missing_kernels_are_those_of_pytorchs_own_table():
    yaml = pytest.importorskip("yaml")
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    sim.set_mode("cuda")
    checked = []
    for entry in yaml.load(table.read_text(), yaml.CSafeLoader):
        name, signature = entry["func"].split("(", 1)
        keys = {key.strip() for keys in entry.get("dispatch", {}) for key in keys.split(",")}
        only_on_host = "CPU" in keys and not any(key.startswith(("CUDA", "Composite")) for key in keys)
        # The others are for tests, for gradients, or for tensors that no device but the host takes.
        skipped = ("_test", "_foobar", "backward", "quantize", "to_mkldnn", "narrow_copy")
        if not only_on_host or any(word in name for word in skipped) or not signature.startswith("Tensor"):
            continue
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        with pytest.raises(NotImplementedError, match="no kernel"):
            op(**{each.name: any_value(each.type) for each in op._schema.arguments if not each.has_default_value()})
        checked.append(name)
    assert "histogram.bin_ct" in checked and "_add_relu.Tensor" in checked


def any_value(kind):
    if isinstance(kind, torch.OptionalType):
        return None
    if isinstance(kind, torch.ListType):
        return [any_value(kind.getElementType())]
    return (
        torch.ones(1, device="sim:0")
        if isinstance(kind, torch.TensorType)
        else {"bool": True, "str": ""}.get(str(kind), 1)
    )


@pytest.fixture(scope="module")
def custom():
    library = torch.library.Library("kernels", "DEF")
    for name, keys in {
        "host": ["CPU"],
        "both": ["CPU", "CUDA"],
        "card": ["CUDA"],
        "any": ["CompositeExplicitAutograd"],
    }.items():
        library.define(f"{name}(Tensor x) -> Tensor")
        for key in keys:
            library.impl(name, lambda x: x + 1, key)
        if name != "any":
            library.impl(name, torch.empty_like, "Meta")
    return library


@pytest.mark.parametrize(
    ("code", "device"),
    [
        ("host(x)", "cpu"),
        ("both(x.cpu())", "cuda:0"),
        ("any(x)", "cuda:0"),
        ("any(x.cpu() * 2)", "cpu"),
        ("any(x.cpu().cuda())", "cuda:0"),
    ],
)
def test_a_custom_operator_goes_where_it_has_a_kernel(custom, code, device):
    plan = torch_cleave.plan(scripted("x", f"torch.ops.kernels.{code}"), torch.ones(4), devices=[CARD, "cpu"])
    assert devices_of(plan)[f"kernels::{code.partition('(')[0]}"] == device


def test_a_user_can_vouch_for_a_kernel_that_this_machine_lacks(custom):
    card = {"device": "cuda:0", "memory": "8GiB", "supported_ops": ["*", "kernels::host"]}
    plan = torch_cleave.plan(scripted("x", "torch.ops.kernels.host(x)"), torch.ones(4), devices=[card, "cpu"])
    assert devices_of(plan) == {"kernels::host": "cuda:0"}


@pytest.mark.parametrize(
    ("code", "elements"),
    [
        ("torch.cudnn_convolution_relu(x, w, None, [2, 2], [1, 1], [1, 1], 1)", 2 * 4 * 4 * 4),
        ("torch.cudnn_convolution_add_relu(x, w, x, 1, None, [1, 1], [1, 1], [1, 1], 1)", 2 * 4 * 8 * 8),
        (
            "torch.cudnn_convolution_transpose(x, w, [0, 0], [0, 0], [1, 1], [1, 1], 1, False, False, False)",
            2 * 4 * 100,
        ),
        ("torch._scaled_dot_product_efficient_attention(x, x, x, None, False)[0]", 2 * 4 * 8 * 9),
        ("torch.ops.kernels.card(x)", 2 * 4 * 8 * 8),
    ],
)
def test_an_operator_that_only_cuda_has_is_sized_and_stays_there(custom, code, elements):
    example = torch.ones(2, 4, 8, 8), torch.ones(4, 4, 3, 3)
    plan = torch_cleave.plan(scripted("x, w", code), example, devices=["cpu=1GiB", CARD])
    [node] = json.loads(plan.to_json())["nodes"]
    assert (node["output_bytes"], node["unsupported_on"]) == (4 * elements, ["cpu"])


def workspace_on_cuda_alone(model, *example):
    cuda, other = (torch_cleave.plan(model, example, devices=[each]).devices[0] for each in ("cuda:0=500MiB", "sim:0"))
    return cuda["workspace_bytes"] - other["workspace_bytes"]


@pytest.mark.parametrize(
    ("dtype", "heads", "width", "is_fused"),
    [
        (torch.float32, 4, 8, True),
        (torch.float16, 2, 8, True),
        (torch.float64, 4, 8, False),
        (torch.float32, 2, 8, False),
        (torch.float32, 4, 6, False),
    ],
)
def test_counts_the_scores_of_attention_without_a_fused_kernel(dtype, heads, width, is_fused):
    query, key = torch.ones(1, 4, 256, width, dtype=dtype), torch.ones(1, heads, 256, width, dtype=dtype)
    model = traced(lambda q, k: F.scaled_dot_product_attention(q * 2, k * 2, k * 3, enable_gqa=heads < 4), query, key)
    assert (workspace_on_cuda_alone(model, query, key) > 2 * 4 * 256 * 256 * 4) != is_fused


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_counts_cudnns_copy_of_recurrent_weights(kind):
    layer, x = kind(256, 256, 2), torch.ones(1, 1, 256)
    weights = sum(4 * each.numel() for each in layer.parameters())
    assert workspace_on_cuda_alone(torchscript.trace(layer, x), x) == pytest.approx(weights, rel=0.01)


def test_counts_the_temporary_of_a_strided_copy():
    x = torch.ones(512, 512)
    model = scripted("x", "torch.relu(x).expand(6, 512, 512).sum()")
    pin = {"aten::relu": "cuda:0", "aten::expand": "cuda:0", "aten::sum": "cpu"}
    [card, _] = torch_cleave.plan(model, x, devices=["cuda:0=64MiB", "cpu"], pin=pin).devices
    assert card["peak_bytes"] == (1 + 6) * MIB  # The result of relu, and its six copies, packed to be sent.


class Fork(nn.Module):
    def forward(self, x):
        early = torch.relu(x)
        late = torch.sin(early.repeat(4, 1)).sum(0)
        return torch.tanh(early) + late


@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_tensor_is_sent_before_its_source_does_later_work(asynchronous):
    model, x = torchscript.script(Fork()), torch.randn(64, 64)
    devices = [{"device": f"sim:{index}", "asynchronous": asynchronous} for index in range(2)]
    pin = {"": "sim:0", "aten::tanh": "sim:1", "aten::add": "sim:1"}
    plan = torch_cleave.plan(model, x, devices=devices, pin=pin, strategy="capability")
    split = torch_cleave.apply(model, torch_cleave.Plan.from_json(plan.to_json()))
    assert_close(split(x), model(x))
    kinds = [node.kind() for node in split.inlined_graph.nodes()]
    assert ("aten::to" in kinds[kinds.index("aten::relu") : kinds.index("aten::repeat")]) == asynchronous
    assert [each["value"] for each in plan.transfers if each.get("early")] == ["aten::relu"] * asynchronous
