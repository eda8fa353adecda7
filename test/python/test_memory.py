"""A split stays within its planned peaks, which the simulated devices measure."""

import json
import zipfile

import pytest
import torch
import torch_cleave
import torchscript
from calls import Call
from torch import Tensor, nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch_cleave import sim


def check_holds(model, example, calls, slack=None, **config):
    """Caps the device at the plan's peak, and makes each call three times. `slack` limits planned over measured."""
    plan = torch_cleave.plan(model, example, devices=["sim:0"], **config)
    split, device = torch_cleave.apply(model, plan), plan.devices[0]
    sim.set_memory(0, device["peak_bytes"])
    for call in calls * 3:
        assert_close(split(*call), model(*call))
    if slack is not None:
        assert device["peak_bytes"] - device["workspace_bytes"] <= slack * sim.peak_bytes(0)
    return plan


HIDDEN = {
    "mse_loss": lambda x, y: F.mse_loss(x, y) + x * y,
    "binary_cross_entropy": lambda x, y: F.binary_cross_entropy(x, y) + x * y,
    "hfft": lambda x, y: torch.fft.hfft(x).flatten(),
    "ifft2": lambda x, y: torch.fft.ifft2(x.transpose(0, 2)).flatten(),
    "conjugate": lambda x, y: torch.complex(x, y) * torch.complex(y, x).conj(),
    "fold": lambda x, y: F.fold(x[:1].repeat(1, 9, 4), (2, 2 * x.shape[2]), 3, padding=1).sum() + x,
    "inverse": lambda x, y: torch.linalg.inv(x[0, :4, :4] + 9 * torch.eye(4)),
    "padded channels last": lambda x, y: F.pad(x[None].permute(0, 3, 1, 2), [4] * 4, mode="replicate").flatten(1),
    "columns of nonzero": lambda x, y: torch.nonzero(x >= 0).flatten(),
}


@pytest.mark.parametrize("shape", [(3, 5, 4), (24, 70, 130)])
@pytest.mark.parametrize("name", HIDDEN)
def test_counts_what_a_kernel_allocates_unseen(name, shape):
    inputs = torch.rand(shape), torch.rand(shape)
    check_holds(torchscript.trace(Call(HIDDEN[name]), inputs), inputs, [inputs], slack=2)


def test_counts_a_kernels_own_copy_of_its_input():
    x = torch.rand(100, 64, 300)
    model = torchscript.trace(Call(lambda x: F.max_pool2d(x[:, :, ::2], 2)), x)
    device = torch_cleave.plan(model, x, devices=["sim:0"]).devices[0]
    assert device["workspace_bytes"] >= x[:, :, ::2].numel() * 4  # The kernel makes its input contiguous.


@pytest.mark.parametrize("trainable", [False, True])
def test_holds_a_linear_layer_on_a_transposed_batch(trainable):
    x = torch.randn(4, 64, 256)
    model = nn.Sequential(Call(lambda x: x.transpose(1, 2)), nn.Linear(64, 8)).requires_grad_(trainable)
    check_holds(torchscript.trace(model, x), x, [(x,)])


def test_holds_the_examples_shape_in_any_layout():
    x = torch.randn(6, 3, 32, 32)
    model = torchscript.script(nn.Sequential(nn.Conv2d(3, 8, 1), nn.Flatten(), nn.Linear(8 * 32 * 32, 4)))
    layouts = [x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT, x.repeat(1, 1, 1, 2)[..., ::2]]
    check_holds(model, x, [(each,) for each in [x, *layouts]], slack=1.1)


def test_a_view_of_one_argument_leaves_the_others_free_to_have_any_layout():
    x, mask = torch.randn(16, 32, 64), torch.ones(4, 4)
    model = torchscript.trace(Call(lambda x, mask: x.flatten().sum() + mask.view(-1)), (x, mask))
    check_holds(model, (x, mask), [(x.mT.contiguous().mT, mask)], slack=1.1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ParameterList(torch.randn(64, 64) / 8 for _ in range(8))

    def forward(self, x):
        products = [torch.addmm(x, x, weight) for weight in self.experts]
        return torch.stack(products), sum(torch.mm(x + i, weight) for i, weight in enumerate(self.experts))


def test_keeps_the_executor_from_joining_products():
    x = torch.randn(4, 64)
    model = Experts()
    plan = torch_cleave.plan(torchscript.trace(model, x), x, devices=["sim:0"])
    split = torch_cleave.apply(torchscript.trace(model, x), plan)
    sim.set_memory(0, plan.devices[0]["peak_bytes"])
    for _ in range(4):
        assert_close(split(x), model(x))


class Repeats(nn.Module):
    def forward(self, x):
        total = x.sum()
        for _ in range(3):
            total = total + x.tanh().sum()
            total = total + (x + total).sum()
        return total


def test_keeps_the_executor_from_holding_a_result_over_a_loops_trips():
    x = torch.randn(1000)
    check_holds(torchscript.script(Repeats()), x, [(x,)], slack=1.01)


class Rest(nn.Module):
    def forward(self, x):
        chosen = x[x[:, 0] > 0]
        return torch.cdist(chosen, x[chosen.size(0) :]).sum(), x[chosen.size(0) :].repeat(1, 3).sum()


def test_holds_sizes_that_fall_as_a_count_rises():
    x = torch.rand(64, 8) + 1
    calls = [(torch.cat([x[:count], -x[count:]]),) for count in (0, 20, 32, 64)]
    check_holds(torchscript.script(Rest()), x, calls)


class TwoCounts(nn.Module):
    def forward(self, x):
        rising, falling = torch.nonzero(x > 0).size(0), torch.nonzero(x > 1).size(0)
        return torch.outer(x[:rising], x[falling:]).sum()


def test_holds_a_size_that_rises_with_one_count_and_falls_with_another():
    x = torch.rand(100) / 2 + 0.1
    check_holds(torchscript.script(TwoCounts()), x, [(x,)], slack=1.1)


class Window(nn.Module):
    def __init__(self, rows: int):
        super().__init__()
        self.rows, self.past = rows, torch.zeros(0, 16)

    def forward(self, chunk):
        self.past = torch.cat([self.past, chunk])[-self.rows :]
        return self.past.repeat(1, 8).mean(0)


@pytest.mark.parametrize("chunks", [2, 300])
def test_holds_state_that_grows_up_to_a_limit(chunks):
    x = torch.randn(8, 16)
    check_holds(torchscript.script(Window(8 * chunks)), x, [(x,)] * (chunks // 3 + 2), slack=1.6)


def test_says_how_many_calls_it_holds_of_state_that_grows_for_ever():
    x = torch.randn(8, 16)
    assert "holds the first 3" in str(check_holds(torchscript.script(Window(10**9)), x, [(x,)]))


class Batches(nn.Module):
    past: list[Tensor]

    def __init__(self):
        super().__init__()
        self.past, self.calls = [], 0

    def forward(self, chunk):
        self.calls += 1
        self.past.append(chunk.relu())
        if len(self.past) == 10:
            self.past.clear()
        return chunk.repeat(1 + min(self.calls // 4, 4), 1).sum(0)


def test_holds_state_that_is_cleared_and_sizes_that_follow_a_counter():
    x = torch.randn(8, 16)
    check_holds(torchscript.script(Batches()), x, [(x,)] * 15, slack=1.5)


class Replace(nn.Module):
    def forward(self, past: list[Tensor]):
        for index in range(len(past)):
            past[index] = torch.cat([past[index], past[index][:1]])
        return past


def test_counts_list_entries_that_the_caller_still_holds():
    past = [torch.randn(99, 10).to("sim:0") for _ in range(4)]
    plan = torch_cleave.plan(torchscript.script(Replace()), (past,), devices=["sim:0"])
    assert plan.devices[0]["peak_bytes"] == 4 * (99 + 100) * 10 * 4


def test_counts_results_that_wait_in_a_pipeline():
    x = torch.randn(100, 10)
    plan = torch_cleave.plan(torchscript.script(nn.ReLU()), x, devices=["sim:0"], in_flight=4)
    assert plan.devices[0]["peak_bytes"] == (2 + 3) * 4000  # One request's input and result, and three results.


def test_counts_packed_and_sparse_weights():
    layer = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(512, 256)), {nn.Linear})
    plan = torch_cleave.plan(torchscript.script(layer), torch.ones(1, 512), devices=["cpu"])
    assert plan.devices[0]["weight_bytes"] == 512 * 256 + 256 * 4

    class Sparse(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix = torch.eye(100).to_sparse()

        def forward(self, x):
            return torch.mm(self.matrix, x)

    plan = torch_cleave.plan(torchscript.script(Sparse()), torch.ones(100, 2), devices=["cpu"])
    assert plan.devices[0]["weight_bytes"] == 100 * (4 + 2 * 8)


def test_sizes_a_plan_anew_for_a_model_with_other_constants():
    x = torch.randn(1, 3, 32, 32)
    small, large = (torchscript.trace(nn.Upsample(scale_factor=factor), x) for factor in (2.0, 8.0))
    plan = torch_cleave.plan(small, x, devices=["sim:0=1GiB"])
    assert torch_cleave.plan_of(torch_cleave.apply(small, plan)).to_json() == plan.to_json()
    assert torch_cleave.plan_of(torch_cleave.apply(large, plan)).devices[0]["peak_bytes"] >= 65 * x.numel() * 4
    with pytest.raises(torch_cleave.Error, match=r"other constants, and cannot run: sim:0 would need"):
        torch_cleave.apply(large, torch_cleave.plan(small, x, devices=["sim:0=200KiB"]))


class Detector(nn.Module):
    """Its loop depends on data, so the example has to run."""

    def forward(self, scores):
        best = scores[scores > 0.5].sort(descending=True)[0][:100]
        masks = torch.zeros(best.size(0), 32, 32)
        for index in range(best.size(0)):
            masks[index] += best[index]
        return masks.sigmoid()


def test_a_plan_on_no_detections_holds_the_most_that_the_model_keeps():
    plan = check_holds(torchscript.script(Detector()), torch.zeros(5000), [(torch.rand(5000),)], slack=1.1)
    assert "upper bounds: aten::index gives at most 5000" in " ".join(str(plan).split())


class Guarded(nn.Module):
    def forward(self, scores):
        rows = torch.zeros(int((scores > 0.5).sum()), 8)
        if bool((scores > 0.5).any()):
            for score in scores[scores > 0.5][:3]:
                rows = rows + score
        return rows.sum()


def test_a_plan_on_no_detections_holds_what_tests_on_the_mask_guard():
    check_holds(torchscript.script(Guarded()), torch.zeros(500), [(torch.ones(500),)], slack=1.1)


class Columns(nn.Module):
    def forward(self, x):
        chosen = x[:, x[0] > 0]
        assert chosen.size(0) <= 8
        return chosen.repeat(4, 1).sum()


def test_an_assert_on_another_size_is_no_bound():
    check_holds(torchscript.script(Columns()), torch.ones(8, 500), [(torch.ones(8, 500),)])


def test_a_plan_sized_on_data_outlives_a_change_of_mode():
    model = torchscript.script(nn.Sequential(nn.Dropout(0.0), Guarded()))
    plan = torch_cleave.plan(model, torch.ones(9), devices=["sim:0"])
    assert_close(torch_cleave.apply(model.eval(), plan)(torch.ones(9)), model(torch.ones(9)))


class Pairs(nn.Module):
    def forward(self, x):
        near = torch.nonzero(torch.cdist(x, x) < 1.0)
        return torch.nonzero(near[:, 0, None] == near[None, :, 1]).sum(0)


def test_a_refusal_names_the_bounds_and_stated_ones_lift_it():
    model, x = torchscript.script(Pairs()), torch.rand(200, 3) * 10
    with pytest.raises(torch_cleave.Error, match=r"upper bounds.*aten::nonzero#2 is planned to give 1600000000"):
        torch_cleave.plan(model, x, devices=["sim:0=1GiB"])
    plan = check_holds(model, x, [(x,)], bounds={"": 2000, "aten::nonzero": 500})
    bounds = {node["name"]: node["bound"] for node in json.loads(plan.to_json())["nodes"] if "bound" in node}
    assert bounds == {"aten::nonzero": 500, "aten::nonzero#2": 2000}
    assert torch_cleave.revise(model, plan.moved({"aten::sum": "cpu"})).devices[0]["peak_bytes"] < 2**20
    with pytest.raises(torch_cleave.Error, match=r"bounds has 'aten::nonzer'"):
        torch_cleave.plan(model, x, devices=["sim:0"], bounds={"aten::nonzer": 5})


class Checked(nn.Module):
    def forward(self, x):
        count = (x > 0).sum().item()
        torch._check(count >= 0)
        torch._check(count <= 50)
        return torch.ones(count, 100).sum(0)


def test_uses_the_bound_that_a_model_asserts():
    plan = torch_cleave.plan(Checked(), -torch.ones(1000), devices=["sim:0"])
    assert json.loads(plan.to_json())["sizing"]["method"] == "upper_bound"
    assert 50 * 100 * 4 <= plan.devices[0]["peak_bytes"] < 51 * 100 * 4 + 100


def test_a_pipeline_says_when_an_input_is_larger_than_planned():
    split = torch_cleave.split(torchscript.script(nn.ReLU()), torch.ones(2, 100), devices=["sim:0=1600"])
    sim.set_memory(0, 1600)
    with torch_cleave.Pipeline(split, in_flight=1) as pipeline:
        with pytest.raises(RuntimeError, match=r"inputs \(float32\[3, 100\]\) are larger than the plan's") as raised:
            pipeline.submit(torch.ones(3, 100)).result()
        assert not isinstance(raised.value, torch_cleave.Error)
        assert_close(pipeline.submit(torch.ones(2, 100)).result(), torch.ones(2, 100))


def test_a_stage_with_many_branches_is_saved_in_small_files(tmp_path):
    model, x = torchscript.script(nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(100))).eval()), torch.randn(3, 4)
    torch_cleave.save(model, tmp_path / "split.pt", torch_cleave.plan(model, x, devices=["cpu"]))
    with zipfile.ZipFile(tmp_path / "split.pt") as archive:
        sources = [archive.read(name).decode() for name in archive.namelist() if name.endswith(".py")]
    assert max(source.count(" if ") for source in sources) <= 64  # Loading is quadratic in that number.
    split = torchscript.load(tmp_path / "split.pt")
    for mode in (False, True):
        assert_close(split.train(mode)(x), model.train(mode)(x))
    with torch_cleave.Pipeline(split.eval()) as pipeline:
        assert_close(pipeline.submit(x).result(), model.eval()(x))
