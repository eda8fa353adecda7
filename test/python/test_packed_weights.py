"""What a fused module keeps of its weights follows every write to them, whatever pointer or process makes it."""

import ctypes
import gc
import io
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
import torch_cleave
import torchscript
import without_userfaultfd
from fusing import assert_same, needs_layers, operators_in_groups, operators_run_by, reloaded
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm

pytestmark = needs_layers

# Each weight is large enough for its pages to be watched.
LAYERS = {
    "linear": lambda: (nn.Linear(256, 250), torch.randn(9, 256)),
    "convolution": lambda: (nn.Conv2d(64, 64, 3), torch.randn(1, 64, 6, 6)),
}


def fused_and_original(kind="convolution"):
    model, x = LAYERS[kind]()
    return torch_cleave.fuse(torchscript.script(model.requires_grad_(False)), x), model, x


def assert_follows(fused, model, x, write):
    """`write(index, value)` sets one element of the fused module's weight."""
    size = model.weight.numel()
    for index in (0, size // 3, size - 1):
        for _ in range(10):  # After a write, the pages are watched again from the eighth call on.
            fused(x)
        write(index, 50.0)
        model.weight.view(-1)[index] = 50
        assert_same(fused(x), model(x))


def through_a_system_call(weight):
    floats = (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())

    def write(index, value):
        reader, writer = os.pipe()
        with io.FileIO(reader) as source, io.FileIO(writer, "w") as sink:
            sink.write(ctypes.c_float(value))
            source.readinto(memoryview(floats)[index : index + 1])

    return write


POINTERS = {
    "raw": lambda weight: (ctypes.c_float * weight.numel()).from_address(weight.data_ptr()).__setitem__,
    "numpy": lambda weight: weight.numpy().reshape(-1).__setitem__,
    "dlpack": lambda weight: torch.from_dlpack(weight).view(-1).__setitem__,
    "system call": through_a_system_call,
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("pointer", POINTERS)
@pytest.mark.parametrize("load", [lambda module: module, reloaded])
def test_one_element_that_is_written_through_a_kept_pointer_shows_in_the_next_call(kind, pointer, load):
    fused, model, x = fused_and_original(kind)
    fused = load(fused)
    assert_follows(fused, model, x, POINTERS[pointer](fused.weight))


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("shared", [False, True])
def test_a_write_to_the_file_that_a_weight_maps_shows_in_the_next_call(tmp_path, kind, shared):
    fused, model, x = fused_and_original(kind)
    model.weight.numpy().tofile(tmp_path / "weight")
    fused.weight = torch.from_file(str(tmp_path / "weight"), shared, model.weight.numel()).view_as(model.weight)
    with (tmp_path / "weight").open("r+b") as file:
        assert_follows(fused, model, x, lambda index, value: os.pwrite(file.fileno(), ctypes.c_float(value), 4 * index))


def test_no_page_is_watched_while_io_uring_can_write_behind_the_page_table():
    def watched_mappings():
        return Path("/proc/self/smaps").read_text().count(" uw ")

    fused, model, x = fused_and_original()
    setup, register, syscall = 425, 427, ctypes.CDLL(None).syscall
    ring = syscall(setup, 4, ctypes.create_string_buffer(120))
    if ring < 0:
        pytest.skip("this system has no io_uring")
    with io.FileIO(ring):
        assert syscall(register, ring, 0, (ctypes.c_size_t * 2)(fused.weight.data_ptr(), fused.weight.nbytes), 1) == 0
        before = watched_mappings()
        assert_same(fused(x), model(x))
        assert watched_mappings() <= before


def test_two_storages_on_the_same_memory_both_see_a_write():
    first, model, x = fused_and_original()
    second, array = reloaded(first), model.weight.numpy().copy()
    first.weight, second.weight = torch.from_numpy(array), torch.from_numpy(array)
    assert_follows(lambda x: (first(x) + second(x)) / 2, model, x, array.reshape(-1).__setitem__)


def test_a_write_to_a_weight_with_gaps_shows_in_the_next_call():
    fused, model, x = fused_and_original("linear")
    array = numpy.zeros((250, 4096), numpy.float32)[:, 1000:1256]
    fused.weight = torch.from_numpy(array).copy_(model.weight)
    assert_follows(fused, model, x, array.flat.__setitem__)


FORKS = """
import os, torch, torch_cleave, torchscript
torch.set_num_threads(1)
torch.set_grad_enabled(False)
model, x = torch.nn.Conv2d(64, 64, 3).requires_grad_(False), torch.randn(1, 64, 6, 6)
fused = torch_cleave.fuse(torchscript.script(model), x)
for is_shared in (False, True):
    if is_shared:
        fused.weight.share_memory_(), model.weight.share_memory_()
    fused(x), fused(x), fused(x)
    child = os.fork()
    for index in (20, 40) if child == 0 else ():
        for _ in range(10):
            fused(x)
        fused.weight.numpy()[index, 0, 0, 0] = model.weight[index, 0, 0, 0] = 50 + is_shared
        torch.testing.assert_close(fused(x), model(x), rtol=0, atol=1e-3)
    if child == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert (model.weight.max() > 50) == is_shared
    torch.testing.assert_close(fused(x), model(x), rtol=0, atol=1e-3)
"""


def test_a_forked_childs_writes_show_in_the_child_and_through_shared_memory_in_its_parent():
    subprocess.run([sys.executable, "-c", FORKS], check=True)


def test_a_weight_that_changes_in_each_step_takes_no_fault_for_each_page():
    x = torch.randn(9, 1024)
    fused = torch_cleave.fuse(torchscript.script(nn.Linear(1024, 1024).requires_grad_(False)), x)
    array = fused.weight.numpy()
    for _ in range(3):
        fused(x)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        array += 1
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < array.nbytes / resource.getpagesize() / 2


def test_the_tests_of_kept_pointers_pass_where_userfaultfd_is_forbidden():
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "written_through"]
    subprocess.run([sys.executable, without_userfaultfd.__file__, *tests], check=True)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(5, 256, 250), (33, 1001, 77), (400, 130, 900)])
def test_a_matrix_that_is_packed_on_the_way_gives_the_bits_of_a_kept_one(rows, depth, columns):
    class Model(nn.Linear):
        def forward(self, x, skip):
            return (F.linear(x, self.weight, self.bias) + skip).relu()

    model, inputs = Model(depth, columns), (torch.randn(rows, depth), torch.randn(rows, columns))
    kept = torch_cleave.fuse(torchscript.script(model), inputs)
    shared = reloaded(kept)
    shared.weight.share_memory_()
    assert "linear" not in operators_run_by(lambda: shared(*inputs))
    assert torch.equal(shared(*inputs), kept(*inputs))
    assert_same(shared(*inputs), model(*inputs))


def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_a_matrix_in_shared_memory_gets_no_packed_copy():
    x = torch.randn(8, 4096)
    fused = torch_cleave.fuse(torchscript.script(nn.Linear(4096, 4096)), x)
    fused.weight.share_memory_()
    before = resident()
    fused(x)
    assert resident() < before + 0.2 * fused.weight.nbytes


def test_a_dispatched_model_keeps_what_it_derived_while_others_hold_its_weights():
    class Model(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.sin())

    model, x = Model(256, 256).eval(), torch.randn(9, 256)
    alias = torch.from_dlpack(model.state_dict()["weight"])
    dispatched = torch_cleave.dispatch(model, (x,), devices=["cpu"], fuse=True)
    for row in (3, 100):
        dispatched(x), dispatched(x)
        assert "sin" not in operators_run_by(lambda: dispatched(x))
        alias[row, 77] = 5
        assert_same(dispatched(x), model(x))


def test_what_depends_only_on_weights_is_computed_once_until_they_change():
    model, x = nn.Sequential(weight_norm(nn.Linear(32, 32)), nn.ReLU()), torch.randn(9, 32)
    fused = torch_cleave.fuse(torchscript.trace(model, x), x)
    assert operators_in_groups(fused) == ["weight_norm", "linear relu"]
    for _ in range(2):
        assert_same(fused(x), model(x))
        assert "_weight_norm" not in operators_run_by(lambda: fused(x))
        for parameter in [*model.parameters(), *fused.parameters()]:
            parameter.data.add_(0.5)


def test_saving_the_weights_does_not_stop_them_from_being_kept():
    class Model(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.sin(), self.bias) + x @ self.weight.t()

    x = torch.randn(9, 32)
    fused = torch_cleave.fuse(torchscript.trace(Model(32, 32), x), x)
    fused(x), fused(x)
    torch.save(fused.state_dict(), io.BytesIO())
    gc.collect()
    fused(x), fused(x)
    assert not {"sin", "t"} & operators_run_by(lambda: fused(x))


def test_a_packed_weight_can_be_resized():
    x = torch.randn(8, 8)
    fused = torch_cleave.fuse(torchscript.script(nn.Linear(8, 8, bias=False).requires_grad_(False)), x)
    for columns in (16, 32):
        fused(x)
        fused.weight.resize_(columns, 8).fill_(columns)
        assert_same(fused(x), F.linear(x, fused.weight))


def test_packed_weights_are_freed_with_the_module():
    size, x = 64 << 20, torch.randn(1, 4096, 3, 3)
    fused = torch_cleave.fuse(torchscript.script(nn.Conv2d(4096, 4096, 1)), x)
    before = resident()
    fused(x)
    weights = fused.state_dict()
    assert resident() > before + 0.9 * size
    del fused
    assert resident() < before + 0.2 * size and weights
