"""Fused layers are a drop-in: for each form of a model, for other inputs, and after any change to it."""

import copy
import json
import random
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch_cleave
import torchscript
from fusing import assert_same, needs_layers, operators_in_groups, operators_run_by, reloaded
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

pytestmark = needs_layers


class Images(nn.Module):
    """A residual block, a gate, a pooling and a skip. Its result is an image, whose strides the caller sees."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.depthwise = nn.Conv2d(32, 32, 3, groups=32)
        for each in (self.stem[1], self.block[1]):
            each.running_mean.normal_()
            each.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = self.stem(x)
        y = torch.relu(self.block(x) + x)
        y = torch.cat([y * self.gate(y), x], 1)
        return F.hardswish(self.depthwise(F.max_pool2d(y, 2)))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.scale = nn.Linear(32, 96), nn.Linear(32, 32), nn.Parameter(torch.rand(32))

    def forward(self, x):
        normed = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.scale.exp()
        q, k, v = self.qkv(normed).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4).unbind()
        mixed = torch.softmax(q @ k.transpose(2, 3) / 3, -1) @ v
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def in_form(model, x, form):
    if form == "exported":
        sizes = dict.fromkeys([0, 2, 3] if x.dim() == 4 else [0, 1], torch.export.Dim.AUTO)
        return torch.export.export(model, (x,), dynamic_shapes=(sizes,))
    module = torchscript.trace(model, x) if form == "traced" else torchscript.script(model)
    return torchscript.freeze(module) if form == "frozen" else module


@pytest.mark.parametrize("form", ["scripted", "traced", "frozen", "exported"])
def test_a_network_of_convolutions_keeps_its_results_and_their_strides(form):
    model, x = Images().eval(), torch.randn(2, 3, 12, 12)
    fused = reloaded(torch_cleave.fuse(in_form(model, x, form), x))
    for other in [x, torch.randn(3, 3, 17, 22), x.contiguous(memory_format=torch.channels_last), x.transpose(2, 3)]:
        assert_same(fused(other), model(other))
    assert not operators_run_by(lambda: fused(x)) & {"convolution", "batch_norm", "max_pool2d", "cat", "contiguous"}
    with pytest.raises((RuntimeError, torch.jit.Error)):
        fused(torch.randn(2, 4, 12, 12))


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.weight = nn.Conv2d(3, 16, 3, stride=2), nn.Parameter(torch.randn(16, 16, 3, 3))
        self.pool, self.stride = nn.MaxPool2d(2), 2

    def forward(self, x):
        return F.conv2d(self.pool(self.first(x)), self.weight, None, self.stride, 1)


@pytest.mark.parametrize("norm", [nn.Identity(), nn.BatchNorm2d(16)])
def test_a_scripted_pooling_and_a_stride_that_is_an_attribute_are_layers_too(norm):
    module, x = torchscript.script(nn.Sequential(Strided(), norm).eval()), torch.randn(2, 3, 33, 33)
    fused = torch_cleave.fuse(module, x)
    assert [each.nodes[0].split("::")[1] for each in torch_cleave.groups_of(fused)] == [
        "conv2d",
        "max_pool2d",
        "conv2d",
    ]
    for stride in (2, 1, 3):
        for each in (module, fused):
            getattr(each, "0").stride = stride
        with torch.no_grad():
            assert_close(fused(x), module(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("form", ["scripted", "traced", "frozen", "exported"])
def test_attention_that_is_written_out_runs_as_one_kernel(form):
    model, x = Tokens().eval(), torch.randn(2, 9, 32)
    fused = reloaded(torch_cleave.fuse(in_form(model, x, form), x))
    assert {"pow mean add rsqrt mul mul", "matmul div softmax matmul", "linear add"} <= set(operators_in_groups(fused))
    for other in [x, torch.randn(2, 2, 32), torch.randn(3, 70, 32)]:
        assert_same(fused(other), model(other))
    assert not operators_run_by(lambda: fused(x)) & {"linear", "matmul", "softmax", "exp"}


@pytest.mark.parametrize("make", [Images, Tokens])
def test_bfloat16_is_as_close_to_float32_as_the_original_is(make):
    model, x = make().eval(), torch.randn(2, 3, 12, 12) if make is Images else torch.randn(2, 9, 32)
    narrow = torchscript.trace(copy.deepcopy(model).bfloat16(), x.bfloat16())
    result = torch_cleave.fuse(narrow, x.bfloat16())(x.bfloat16())
    assert (result.dtype, result.stride()) == (torch.bfloat16, model(x).stride())
    assert (result - model(x)).norm() < 1.2 * (narrow(x.bfloat16()) - model(x)).norm()


CHANGES = {
    "in place": lambda module: module.state_dict(keep_vars=True)["block.0.weight"].mul_(2),
    "through data": lambda module: module.state_dict(keep_vars=True)["block.0.weight"].data.neg_(),
    "through numpy": lambda module: module.depthwise.weight.detach().numpy().fill(0.1),
    "other data": lambda module: setattr(module.depthwise.weight, "data", module.depthwise.weight.flip(0)),
    "another tensor": lambda module: setattr(module.depthwise, "weight", nn.Parameter(module.depthwise.weight * 3)),
    "statistics": lambda module: module.state_dict()["stem.1.running_mean"].data.add_(1),
    "state_dict": lambda module: module.load_state_dict({key: 2 * each for key, each in module.state_dict().items()}),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("load", [lambda module: module, reloaded])
def test_a_changed_weight_shows_in_the_next_call(change, load):
    x = torch.randn(2, 3, 12, 12)
    original = torchscript.trace(Images().eval(), x)
    fused = load(torch_cleave.fuse(original, x))
    assert_close(fused.state_dict(), original.state_dict(), rtol=0, atol=0)
    for calls in (2, 1, 0, 2):
        for _ in range(calls):
            fused(x)
        for module in (original, fused):
            CHANGES[change](module)
        assert_same(fused(x), original(x))


@pytest.mark.parametrize("form", ["scripted", "traced", "frozen", "exported"])
def test_a_few_bags_are_looked_up_by_a_layer_and_many_by_aten(form):
    model, ids = nn.Sequential(nn.EmbeddingBag(50, 64), nn.Linear(64, 8)).eval(), torch.randint(50, (3, 4))
    fused = torch_cleave.fuse(in_form(model, ids, form), ids)
    for bags in (3, 1000):
        ids = torch.randint(50, (bags, 4))
        assert_same(fused(ids), model(ids))
        assert ("embedding_bag" in operators_run_by(partial(fused, ids))) == (bags == 1000)


class Sounds(nn.Module):
    """Convolutions of several forms around a gate, and then recurrent layers. All results keep their strides."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv1d(2, 64, 5, 2), nn.BatchNorm1d(64), nn.GELU())
        self.same = nn.Conv1d(64, 64, 3, padding="same", dilation=2)
        self.up = nn.ConvTranspose1d(128, 16, 4, 2, 1)
        self.gru, self.lstm = nn.GRU(16, 16, 2, batch_first=True), nn.LSTM(16, 8, bidirectional=True)

    def forward(self, x):
        x = self.down(x)
        y = self.same(x) + x
        y = F.pad(torch.cat([y * y.mean(2, keepdim=True).sigmoid(), x], 1), (1, 0))
        z = self.up(y).tanh()
        return y, z, self.lstm(self.gru(z.transpose(1, 2))[0])[0]


@pytest.mark.parametrize("form", ["scripted", "traced", "frozen", "exported"])
def test_convolutions_in_one_dimension_and_recurrent_layers_are_layers(form):
    model, x = Sounds().eval(), torch.randn(2, 2, 41)
    fused = torch_cleave.fuse(torch.export.export(model, (x,)) if form == "exported" else in_form(model, x, form), x)
    fused = fused if form == "exported" else reloaded(fused)
    for each in [x] if form == "exported" else [x, torch.randn(1, 2, 100)]:
        for own, expected in zip(fused(each), model(each), strict=True):
            assert_same(own, expected)
    assert not {"convolution", "_convolution", "gru", "lstm"} & operators_run_by(lambda: fused(x))


BETWEEN_CONVOLUTIONS = [
    nn.PReLU(16), nn.Mish(), nn.ELU(inplace=True), nn.ELU(0.5, inplace=True), nn.SELU(), nn.Softplus(), nn.Softplus(2),
    nn.LogSigmoid(), nn.Hardshrink(), nn.ReflectionPad2d(1), nn.ReplicationPad2d(2), nn.CircularPad2d(1),
    nn.Sequential(nn.Conv2d(16, 64, 1), nn.PixelShuffle(2)),
]  # fmt: skip


@pytest.mark.parametrize("between", BETWEEN_CONVOLUTIONS, ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_operator_between_convolutions_keeps_its_result_and_the_strides(between, layout):
    x = torch.randn(2, 16, 9, 9).to(memory_format=layout)
    model = nn.Sequential(nn.Conv2d(16, 16, 3), between, nn.Conv2d(16, 16, 3), between).eval()
    assert_same(reloaded(torch_cleave.fuse(torchscript.trace(model, x), x))(x), model(x))


AFTER_A_CONVOLUTION = {
    "shuffled frames": (3, lambda y: F.pixel_shuffle(y, 2)),
    "pooled channels": (2, lambda y: F.max_pool3d(y, 2)),
    "averaged channels": (2, lambda y: F.avg_pool3d(y, 2)),
    "padded channels": (2, lambda y: F.pad(y, (1,) * 6, mode="reflect")),
    "pooled sounds": (1, lambda y: F.max_pool2d(y, 2)),
    "cropped to nothing": (1, lambda y: F.pad(y, (-4, -4))),
    "power of two": (2, lambda y: 2**y),
}


@pytest.mark.parametrize("case", AFTER_A_CONVOLUTION)
def test_an_operator_that_minds_the_layout_sees_the_originals(case):
    axes, after = AFTER_A_CONVOLUTION[case]

    class Model(getattr(nn, f"Conv{axes}d")):
        def forward(self, x):
            return after(super().forward(x))

    model, x = Model(64, 80, 3, padding=1), torch.randn(2, 64, *[8] * axes)
    fused = torch_cleave.fuse(torchscript.trace(model, x), x)
    channels_last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    for each in [x] if case in ("shuffled frames", "pooled channels") else [x, channels_last]:  # ATen refuses those.
        assert_close(fused(each), model(each), rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_convolutions_in_three_dimensions_keep_their_results_and_strides(layout):
    x = torch.randn(2, 3, 6, 12, 12)
    block = nn.Conv3d(3, 16, 3, padding=1), nn.BatchNorm3d(16), nn.ReLU(), nn.MaxPool3d((1, 2, 2))
    model = nn.Sequential(*block, nn.Conv3d(16, 16, (3, 1, 2), (2, 1, 1)), nn.AvgPool3d(2)).eval()
    fused = torch_cleave.fuse(torchscript.trace(model, x), x)
    assert "_convolution" not in operators_run_by(lambda: fused(x))
    x = x.to(memory_format=layout)
    assert_same(fused(x), model(x))


def test_a_pooling_of_volumes_is_atens_or_raises_as_it_does():
    dice, taken = random.Random(0), 0
    for _ in range(60):
        size, stride = ([dice.randint(1, 3) for _ in range(3)] for _ in range(2))
        window = size, stride, [dice.randint(0, each // 2) for each in size]
        rounds_up, counts_padding = dice.random() < 0.5, dice.random() < 0.5
        pool = dice.choice(
            [nn.MaxPool3d(*window, ceil_mode=rounds_up), nn.AvgPool3d(*window, rounds_up, counts_padding)]
        )
        model, x = nn.Sequential(nn.Conv3d(2, 11, 1), pool).eval(), torch.randn(2, 2, 4, 5, 6)
        fused = torch_cleave.fuse(torchscript.trace(model, x, check_trace=False), x)
        x = torch.randn(dice.randint(1, 2), 2, *(dice.randint(1, 7) for _ in range(3)))
        try:
            expected = model(x)
        except RuntimeError:
            with pytest.raises(RuntimeError):
                fused(x)
            continue
        assert_same(fused(x), expected)
        taken += not any("pool" in name for name in operators_run_by(partial(fused, x)))
    assert taken > 30


def test_a_scripted_recurrent_layer_follows_its_weights():
    model, x = nn.GRU(16, 16).eval(), torch.randn(9, 5, 16)

    class Outputs(nn.Sequential):
        def forward(self, x):
            return self[0](x)[0]

    original = torchscript.script(Outputs(model).eval())
    fused = torch_cleave.fuse(original, x)
    for _ in range(2):
        fused(x), fused(x)
        for module in (original, fused):
            module.load_state_dict({key: 2 * each for key, each in module.state_dict().items()})
        assert_same(fused(x), original(x))


def test_a_result_that_depends_only_on_weights_is_the_callers_own():
    class Model(nn.Linear):
        def forward(self, x):
            return x + 1, self.weight.exp().t()

    model, x = Model(4, 4), torch.randn(4)
    fused = torch_cleave.fuse(torchscript.script(model), x)
    fused(x)[1].zero_()
    assert_close(fused(x), model(x))


def test_another_method_with_a_batch_norm_is_saved_and_loaded():
    class Model(Images):
        @torch.jit.export
        def features(self, x):
            return self.stem(x)

    model, x = Model().eval(), torch.randn(2, 3, 12, 12)
    assert_same(reloaded(torch_cleave.fuse(torchscript.script(model), x)).features(x), model.features(x))


def test_training_and_gradients_run_the_original_operators():
    model, x = Images().eval(), torch.randn(2, 3, 12, 12)
    fused = torch_cleave.fuse(torchscript.script(copy.deepcopy(model)), x)
    fused(x)
    for set_mode in (lambda module: module.eval(), lambda module: module.block.train(), lambda module: module.train()):
        with torch.enable_grad():
            for module in (model, fused):
                set_mode(module)
                module(x).square().sum().backward()
        assert_close(fused.state_dict(), model.state_dict())
        assert_close([each.grad for each in fused.parameters()], [each.grad for each in model.parameters()])
    assert_same(fused.eval()(x), model.eval()(x))


def test_images_of_another_rank_raise_the_originals_errors():
    model = torchscript.script(Images().eval())
    fused = torch_cleave.fuse(model, torch.randn(2, 3, 12, 12))
    for x, words in [(torch.randn(3, 12, 12), "should contain 12 elements"), (torch.randn(12, 12), "input to conv2d")]:
        for module in (model, fused):
            with pytest.raises((RuntimeError, torch.jit.Error), match=words):
                module(x)


def test_under_autocast_and_in_inference_mode_it_follows_the_original():
    x = torch.randn(2, 3, 12, 12)
    original = torchscript.script(Images().eval())
    fused = torch_cleave.fuse(original, x)
    with torch.inference_mode():
        assert_same(fused(x), original(x))
    assert_same(fused(x), original(x))
    with torch.autocast("cpu"):
        for _ in range(3):  # The executor optimises in the second call.
            assert_close(fused(x), original(x), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
def test_a_pixel_that_is_not_finite_reaches_only_its_own_windows(value):
    x = torch.randn(1, 16, 12, 12)
    original = torchscript.trace(nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.Tanh()), x)
    fused = torch_cleave.fuse(original, x)
    for place in range(0, 144, 13):
        other = x.clone()
        other[0, 3].view(-1)[place] = value
        assert_close(fused(other), original(other), equal_nan=True)


def test_an_image_of_one_channel_leads_to_the_originals_layout():
    x = torch.randn(2, 4, 5, 5).contiguous(memory_format=torch.channels_last)
    original = torchscript.trace(nn.Sequential(nn.Conv2d(4, 1, 1), nn.BatchNorm2d(1), nn.Conv2d(1, 8, 1)).eval(), x)
    assert_same(torch_cleave.fuse(original, x)(x), original(x))


def test_exact_fusion_gives_the_originals_bits():
    x = torch.randn(2, 3, 12, 12)
    original = torchscript.trace(Images().eval(), x)
    host = {"devices": ["cpu"], "fuse": True, "fuse_exact": True}
    for fused in (torch_cleave.fuse(original, x, exact=True), torch_cleave.split(original, x, **host)):
        assert operators_in_groups(fused) == ["add relu"]
        assert torch.equal(fused(x), original(x))


def test_the_bits_do_not_depend_on_the_threads():
    x, threads = torch.randn(2, 3, 40, 40), torch.get_num_threads()
    fused = torch_cleave.fuse(torchscript.trace(Images().eval(), x), x)
    results = []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(fused(x))
    assert torch.equal(results[0], results[1])


def test_a_plan_counts_the_packed_weights_and_does_without_where_they_do_not_fit():
    module, x = torchscript.script(nn.Sequential(nn.Linear(256, 256), nn.ReLU())), torch.randn(64, 256)
    plain = torch_cleave.plan(module, x, devices=["cpu"])
    packed = torch_cleave.plan(module, x, devices=["cpu"], fuse=True)
    peak = packed.devices[0]["peak_bytes"]
    kept = 256 * 256 * 4 + 2 * (x.nbytes + 1024) + (2 << 20) + torch.get_num_threads() * (4 << 20)  # See docs/fuse.md.
    assert 0 <= plain.devices[0]["peak_bytes"] + kept - peak <= x.nbytes
    assert packed.objective["value"] < plain.objective["value"]
    assert operators_in_groups(torch_cleave.apply(module, packed)) == ["linear relu"]
    assert not torch_cleave.groups_of(torch_cleave.split(module, x, devices=[f"cpu={peak - 1}"], fuse=True))


# A chain's result is freed before ATen makes two larger ones, so the arena's pages would add to those.
RESIDENT_PEAK = """
import re, sys, torch, torch_cleave, torchscript
from pathlib import Path

class Model(torch.nn.Linear):
    def forward(self, x):
        y = (torch.nn.functional.linear(x, self.weight).cumsum(0).unsqueeze(0) * 2 + x[:2, :1, None]).sum(0)
        return y.repeat(3, 1).cumsum(1).sum()

def kib(key):
    return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

torch.set_grad_enabled(False)
x = torch.randn(160_000, 64)
traced = torchscript.trace(Model(64, 64), x[:8])
split = torch_cleave.split(traced, x, devices=["cpu"], fuse=True, fuse_exact=sys.argv[1] == "exact")
for _ in range(3):
    split(x[:8])
Path("/proc/self/clear_refs").write_text("5")
before = kib("VmRSS")
for _ in range(2):
    split(x)
print((kib("VmHWM") - before) * 1024 + x.nbytes, torch_cleave.plan_of(split).devices[0]["peak_bytes"])
"""


@pytest.mark.parametrize("kind", ["layers", "exact"])
def test_the_resident_memory_of_a_fused_split_stays_within_its_plan(kind):
    printed = subprocess.run([sys.executable, "-c", RESIDENT_PEAK, kind], capture_output=True, check=True, text=True)
    resident, planned = map(int, printed.stdout.split())
    assert 0.8 * planned < resident < 1.02 * planned


@pytest.mark.parametrize("pin", [{"stem": "sim:0"}, {"block": "sim:0"}, {"gate": "sim:0"}])
def test_a_split_has_layers_on_the_host_and_the_originals_strides(pin):
    x = torch.randn(2, 3, 12, 12)
    original = torchscript.trace(Images().eval(), x)
    pin = dict.fromkeys(["stem", "block", "gate", "depthwise"], "cpu") | pin
    plan = torch_cleave.plan(original, x, devices=["sim:0", "cpu"], pin=pin, fuse=True)
    layers = [each["name"] for each in json.loads(plan.to_json())["groups"] if "convolution" in each["nodes"][0]]
    assert len(layers) == 3
    for each in (plan, plan.moved({layers[0]: "sim:0"})):
        split = reloaded(torch_cleave.apply(original, each))
        assert_same(split(x), original(x))
        with torch_cleave.Pipeline(split) as pipeline:
            assert_same(pipeline.submit(x).result(), original(x))
