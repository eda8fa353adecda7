"""Placed .pt2 files, as stock torch.export.load opens them. The oracle is the model in eager mode."""

import subprocess
import sys
import zipfile

import pytest
import torch
import torch_cleave
import torchscript
from exporting import Lambda, export, random_devices
from test_import import BATCH, MODELS, Tied, assert_acts_as, make
from torch import nn
from torch.export.passes import move_to_device_pass
from torch.testing import assert_close

TWO = ["sim:0", "sim:1"]
ON_ONE_DEVICE = {"cond", "cond_on_size", "map", "loops", "scans", "writes_unseen"}


def placed(source, path, example=None, **options):
    plan = torch_cleave.plan(source, example, **options)
    torch_cleave.save(source, path, plan)
    return plan


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"has_autocast"}))
def test_a_placed_program_computes_the_same(name, tmp_path):
    model = make(name)
    devices = ["sim:0"] if name in ON_ONE_DEVICE else random_devices(name)
    placed(export(model, torch.randn(6, 4), dynamic=BATCH), tmp_path / "split.pt2", devices=devices)
    assert_acts_as(torch.export.load(tmp_path / "split.pt2").module(), model)
    assert_acts_as(torch_cleave.load(tmp_path / "split.pt2"), model)


def test_it_keeps_the_signature_metadata_and_extra_files_and_has_each_weight_on_its_device(tmp_path):
    model, ids = Tied().eval(), torch.randint(50, (2, 5))
    source = export(model, ids, dynamic=BATCH)
    source.graph_module.meta["custom"] = {"owner": "search"}
    torch.export.save(source, tmp_path / "model.pt2", extra_files={"labels.txt": "a b"})
    pin = {"blocks": "sim:1", "table": "sim:0"}
    plan = placed(tmp_path / "model.pt2", tmp_path / "split.pt2", devices=TWO, pin=pin)

    extra = {"labels.txt": ""}
    program = torch.export.load(tmp_path / "split.pt2", extra_files=extra)
    assert extra == {"labels.txt": "a b"} and program.graph_module.meta["custom"] == {"owner": "search"}
    assert program.graph_signature.input_specs == source.graph_signature.input_specs
    assert program.call_spec == source.call_spec and str(program.range_constraints) == str(source.range_constraints)
    assert_close(program.example_inputs, source.example_inputs)
    state = program.state_dict
    assert [state[each].device.index for each in ("table.weight", "blocks.1.0.bias", "head.weight")] == [0, 1, 0]
    assert state["head.weight"].data_ptr() == state["table.weight"].data_ptr()
    assert_close(program.module()(ids), model(ids))
    assert_close(move_to_device_pass(program, "cpu").module()(ids), model(ids))

    assert torch_cleave.plan_of(torch_cleave.load(tmp_path / "split.pt2")) == plan
    with torch_cleave.Pipeline(tmp_path / "split.pt2") as pipeline:
        assert_close(pipeline.submit(ids).result(), model(ids))


def test_it_runs_in_a_process_without_cleave_and_holds_no_data_of_a_modules_example(tmp_path):
    model, x = nn.Linear(4, 4), torch.full((2, 4), 1234.5)
    placed(model, tmp_path / "split.pt2", x, devices=["cpu"])
    code = "import torch; print(torch.export.load('split.pt2').module()(torch.ones(3, 4)).sum().item())"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(done.stdout) == model(torch.ones(3, 4)).sum().item()
    with zipfile.ZipFile(tmp_path / "split.pt2") as archive:
        assert not any(x[0].numpy().tobytes() in archive.read(name) for name in archive.namelist())


def branches_apart():
    return export(make("cond"), torch.ones(2, 4)), {"pin": {"a": "sim:0", "b": "sim:1"}}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (branches_apart, "a cond that runs on both sim:0 and sim:1"),
        (lambda: (export(make("has_autocast"), torch.ones(2, 4)), {}), "autocast for cpu on sim"),
        (lambda: (export(Lambda(lambda self, x: (x * 2 + 1).sin()), torch.ones(2)), {"fuse": True}), "fused groups"),
        (lambda: (torchscript.script(nn.Linear(4, 4)), {"example": torch.ones(4)}), "only from an exported model"),
    ],
)
def test_what_it_cannot_express_is_refused_by_name(case, message, tmp_path):
    source, options = case()
    with pytest.raises(torch_cleave.Error, match=message):
        placed(source, tmp_path / "split.pt2", devices=["cpu"] if "fuse" in options else TWO, **options)
    assert list(tmp_path.iterdir()) == []
