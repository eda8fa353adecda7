import copy
import ctypes
import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_cleave
import torchscript
from torch import nn
from torch.testing import assert_close
from torch_cleave import sim

TWO_SIMS = ["sim:0=24KiB", "sim:1=24KiB"]
LAYER = (64 * 64 + 64) * 4
X = torch.linspace(-1, 1, 128).view(2, 64)


@pytest.fixture
def eager():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).eval()


@pytest.fixture
def model(eager):
    """It shares its weights with `eager`, and has an executor of its own."""
    return torchscript.trace(eager, X, check_trace=False)


def held():
    return [sim.allocated_bytes(index) for index in range(2)]


def warm(module):
    for _ in range(3):
        result = module(X)
    return result


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_first_call_runs_whole_and_the_guard_frees_the_copies(eager, model, mode):
    for index in range(2):
        sim.set_memory(index, "24KiB")
    with mode(), torch_cleave.enabled(devices=TWO_SIMS, strict=True):
        assert_close(model(X), eager(X))
        assert sim.peak_bytes(0) == 0
        assert_close(warm(model), eager(X))
        assert held() == [LAYER, LAYER]
    assert held() == [0, 0]
    assert_close(warm(model), eager(X))
    assert held() == [0, 0]
    with torch_cleave.enabled(devices=["sim:1=1MiB", "cpu"], strategy="auto"):
        sim.set_memory(1, None)
        assert_close(model(X), eager(X))
        assert held() == [0, 2 * LAYER]


def test_a_module_that_was_warm_stays_whole(eager, model):
    warm(model)
    with torch_cleave.enabled(devices=TWO_SIMS):
        assert_close(warm(model), eager(X))
    assert sim.peak_bytes(0) == 0


def test_changes_to_weights_show_in_the_next_call(eager, model):
    for index in range(2):
        sim.set_memory(index, "24KiB")  # Too little for an old copy beside a new one.
    with torch_cleave.enabled(devices=TWO_SIMS, strict=True):
        warm(model)
        eager[0].weight[3].mul_(5)
        assert_close(model(X), eager(X))

        old = eager[2].weight
        eager[2].weight = getattr(model, "2").weight = nn.Parameter(old * 2)
        assert_close(model(X), eager(X))

        assert held() == [LAYER, LAYER]


def step_a_fused_optimizer(eager):
    with torch.enable_grad():
        eager(X).sum().backward()
    torch.optim.Adam(eager.parameters(), lr=0.1, fused=True).step()


def update_statistics(eager):
    nn.functional.batch_norm(X, eager[2].bias.detach(), torch.ones(64), training=True)


@pytest.mark.parametrize("write", [lambda eager: eager[2].bias.data.add_(1), step_a_fused_optimizer, update_statistics])
def test_a_write_that_bumps_no_version_shows_in_the_next_call(eager, model, write):
    with torch_cleave.enabled(devices=TWO_SIMS, strict=True):
        for _ in range(2):
            before = warm(model)
            write(eager)
            assert not eager(X).equal(before)
            assert_close(model(X), eager(X))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loaded_modules_weights_are_sent_once_and_again_after_any_write(eager, model, tmp_path, mode):
    model.save(tmp_path / "model.pt")
    with mode(), torch_cleave.enabled(devices=["sim:0"], strict=True):
        loaded = torchscript.load(tmp_path / "model.pt")
        warm(loaded)
        with torch.profiler.profile(record_shapes=True) as trace:
            loaded(X)
        assert [event.input_shapes[0] for event in trace.events() if event.name == "aten::_to_copy"] == [[2, 64]] * 2

        eager[0].weight.mul_(2)
        loaded.load_state_dict(eager.state_dict())
        assert_close(loaded(X), eager(X))
        array = getattr(loaded, "2").bias.detach().numpy()
        for _ in range(2):
            array += 1
            eager[2].bias.add_(1)
            assert_close(loaded(X), eager(X))


@pytest.mark.parametrize("width", [64, 512])
def test_a_write_through_a_pointer_from_before_shows_in_the_next_call(width):
    eager = nn.Sequential(nn.Linear(64, width)).eval()
    model, weight = torchscript.trace(eager, X, check_trace=False), eager[0].weight
    address = weight.data_ptr()
    with torch_cleave.enabled(devices=["sim:0"], strict=True):
        for offset in (0, weight.nbytes // 2, weight.nbytes - 4):
            warm(model)
            ctypes.memset(address + offset, 0x3F, 4)
            assert_close(model(X), eager(X))


def test_a_write_to_one_of_the_weights_in_a_storage_takes_no_second_copy(eager):
    flat = nn.utils.parameters_to_vector(eager.parameters()).detach()
    nn.utils.vector_to_parameters(flat, eager.parameters())
    model = torchscript.trace(eager, X, check_trace=False)
    sim.set_memory(0, "48KiB")
    with torch_cleave.enabled(devices=["sim:0=48KiB"], strict=True):
        warm(model)
        flat.numpy()[-1] = 5
        assert_close(model(X), eager(X))
        assert held() == [2 * LAYER, 0]


def test_a_write_that_is_undone_after_its_storage_was_sent_shows_too():
    flat = torch.randn(2, 64, 64) / 8
    layers = [nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)]
    layers[0].weight.data, layers[1].weight.data = flat
    first, second = (torchscript.trace(each, X, check_trace=False) for each in layers)
    fused, rows = torch_cleave.fuse(first, X), X.repeat(4, 1)
    fused.weight.data = flat[0]
    fused(rows)
    with torch_cleave.enabled(devices=["sim:0"], strict=True):
        warm(first), warm(second)
        flat[0].mul_(2)
        with torch.jit.optimized_execution(False):  # Without the pass.
            fused(rows)  # It notices that write first, and leaves the storage to be sent later.
        flat[1, -1].neg_()
        first(X)
        flat[1, -1].neg_()
        assert_close(second(X), layers[1](X))


def test_a_weight_on_a_device_is_followed_and_needs_invalidate_only_for_a_kept_pointer(eager):
    placed, x = copy.deepcopy(eager).to("sim:1"), X.to("sim:1")
    model, address = torchscript.trace(placed, x, check_trace=False), placed[2].bias.data_ptr()
    with torch_cleave.enabled(devices=["sim:0"], strict=True):
        model(x), model(x), model(x)
        assert held()[0] == 2 * LAYER
        for each in (eager, placed):
            each[0].bias.data.add_(1)
        assert_close(model(x).cpu(), eager(X))
        for each in (eager[2].bias.data_ptr(), address):
            ctypes.memset(each, 0x3F, 4)
        torch_cleave.invalidate()
        assert_close(model(x).cpu(), eager(X))


def test_instances_of_one_class_keep_their_own_weights_and_state():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 64)
            self.register_buffer("total", torch.zeros(64))

        def forward(self, x):
            left, right = self.a(x).chunk(2)
            self.total.add_(left[0])
            return self.b(right + self.total)

    eagers = [Counts(), Counts()]
    models = [torchscript.script(each) for each in eagers]
    for each in eagers:
        each.total = each.total.clone()
    with torch_cleave.enabled(devices=TWO_SIMS, strict=True):
        for _ in range(3):
            assert_close([each(X) for each in models], [each(X) for each in eagers])
        assert held() == [2 * LAYER, 2 * LAYER]
        assert_close(models[1].total, eagers[1].total)


def test_a_frozen_module_is_split(eager, model):
    frozen = torchscript.freeze(model)
    with torch_cleave.enabled(devices=TWO_SIMS, strict=True):
        assert_close(warm(frozen), eager(X))
        assert held() == [LAYER, LAYER]


@pytest.mark.parametrize("nest", [False, True])
@pytest.mark.parametrize("freeze", [False, True])
def test_a_split_module_is_never_split_again(eager, model, nest, freeze):
    # Freezing leaves its weights in the process for good, so these are devices that no other test counts on.
    split = torch_cleave.split(model, (X,), devices=["sim:8=24KiB", "sim:9=24KiB"])
    split = torchscript.script(nn.Sequential(split).eval()) if nest else split
    split = torchscript.freeze(split) if freeze else split
    with torch_cleave.enabled(devices=["sim:2"], strict=True):
        assert_close(warm(split), eager(X))
    assert sim.peak_bytes(2) == 0


def test_a_failure_warns_once_and_runs_whole(eager, model):
    with torch_cleave.enabled(devices=["sim:0=1KiB"]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(warm(model), eager(X))
        assert_close(warm(model), eager(X))
    assert ["does not fit" in str(each.message) for each in caught] == [True]


def test_a_failure_raises_when_strict(eager, model):
    with torch_cleave.enabled(devices=["sim:0=1KiB"], strict=True), pytest.raises(RuntimeError, match="does not fit"):
        warm(model)
    assert_close(model(X), eager(X))
    with pytest.raises(torch_cleave.Error, match="no strategy"), torch_cleave.enabled(devices=["cpu"], strategy="x"):
        pass


def test_gradients_stay_right(eager, model):
    with torch_cleave.enabled(devices=TWO_SIMS, strict=True):
        warm(model)
        with torch.enable_grad():
            assert_close(*(torch.autograd.grad(each(X).sum(), eager[0].weight) for each in (model, eager)))


def test_threads_share_one_plan(eager, model):
    with torch_cleave.enabled(devices=TWO_SIMS, strict=True), ThreadPoolExecutor(8) as pool:
        for result in pool.map(torch.no_grad()(warm), [model] * 16):
            assert_close(result, eager(X))
        gc.collect()
        assert held() == [LAYER, LAYER]
