import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import torchscript
from torch import nn

TWO_SIMS = ["--device", "sim:0=100KiB", "--device", "sim:1=100KiB"]


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    module = torchscript.script(nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128)).eval())
    module.save(tmp_path / "model.pt")
    return module


def test_help_version_and_wrong_usage(cleave):
    assert all(name in cleave.run("--help").stdout for name in ["inspect", "profile", "plan", "split", "verify", "run"])
    assert cleave.run("--version").stdout.startswith("cleave 0.")
    assert cleave.run().returncode == 2
    assert cleave.run("split", "model.pt").returncode == 2
    assert cleave.run("split", "model.pt", "-o", "x", "--plan", "p", "--device", "cpu").returncode == 2


def test_inspect_counts_weights_and_the_peak(cleave, model):
    report = cleave("inspect", "model.pt", "--input", "1x128")
    weights = sum(4 * parameter.numel() for parameter in model.parameters())
    assert report["weight_bytes"] == weights
    assert report["peak_bytes"] == weights + 2 * 128 * 4
    assert report["nodes"] == ["0/aten::linear", "1/aten::relu", "2/aten::linear"]


def test_a_saved_profile_gives_the_plan_its_times(cleave, model, tmp_path):
    request = ["model.pt", "--input", "3x128"]
    profile = cleave("profile", *request, "--device", "cpu", "-o", "profile.json")
    assert json.loads((tmp_path / "profile.json").read_text()) == profile
    plan = cleave("plan", *request, "--device", "cpu", "--profile", "profile.json")
    assert plan["objective"]["value"] == pytest.approx(sum(profile["devices"][0]["times"].values()))
    assert "sim:0" in cleave.run("profile", *request, "--device", "sim:0").stdout
    assert "overwrite the model" in cleave.error("profile", *request, "--device", "cpu", "-o", "model.pt")
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert "plan.json: this is no profile" in cleave.error(
        "plan", *request, "--device", "cpu", "--profile", "plan.json"
    )


def test_the_flags_of_torch_fx_reach_the_plan(cleave, model):
    devices = [f"--device=sim:{index}=100KiB" for index in range(4)]
    flags = ["--strategy", "kl_based", "--memory-model", "additive", "--time-model", "dataflow", "--saturate-host"]
    plan = cleave("plan", "model.pt", "--input", "1x128", *devices, *flags)
    assert [sorted(stage["logical_device_ids"])[0] for stage in plan["stages"]] == [0, 1]
    assert sorted(id for stage in plan["stages"] for id in stage["logical_device_ids"]) == [0, 1, 2, 3]
    # Two layers, three outputs, the input and the tensor that crosses.
    assert sum(stage["size_bytes"] for stage in plan["stages"]) == 4 * (2 * 129 * 128 + 5 * 128)


def test_a_saved_plan_makes_a_split_that_runs(cleave, model, tmp_path):
    example = torch.randn(3, 128)
    torch.save((example,), tmp_path / "inputs.pt")
    plan = cleave("plan", "model.pt", "--inputs", "inputs.pt", *TWO_SIMS, "-o", "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text()) == plan
    cleave("split", "model.pt", "--plan", "plan.json", "-o", "split.pt")
    assert cleave("inspect", "split.pt")["plan"] == plan
    cleave("run", "split.pt", "--inputs", "inputs.pt", "-o", "result.pt")
    torch.testing.assert_close(torch.load(tmp_path / "result.pt"), model(example))
    assert "out of memory" in cleave.error("run", "split.pt", "--input", "9999x128")


@pytest.mark.parametrize("kind", ["sim", "cuda"])
def test_stock_pytorch_runs_the_split_on_the_host(cleave, model, tmp_path, kind):
    devices = [f"--device={kind}:{index}=100KiB" for index in range(2)]
    cleave("split", "model.pt", "--input", "1x128", *devices, "-o", "split.pt")
    code = """
import sys, torch, torchscript
model, split = (torchscript.load(name, map_location="cpu") for name in ["model.pt", "split.pt"])
x = torch.randn(5, 128)
assert torch.equal(split(x), model(x)) and list(split.state_dict()) == list(model.state_dict())
assert "torch_cleave" not in sys.modules
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], cwd=tmp_path, check=True)


def test_verify_notices_other_weights(cleave, model, tmp_path):
    cleave("split", "model.pt", "--input", "1x128", *TWO_SIMS, "-o", "split.pt")
    assert cleave("verify", "model.pt", "split.pt", "--input", "1x128")["largest_difference"] == 0
    next(model.parameters()).data.add_(1)
    model.save(tmp_path / "other.pt")
    assert "differs from the original in the result" in cleave.error(
        "verify", "other.pt", "split.pt", "--input", "1x128"
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--input", "1x127", *TWO_SIMS], ["float32[1, 127]", "0/aten::linear", "cannot be multiplied"]),
        (["--input", "1x128:int64", *TWO_SIMS], ["int64[1, 128]", "dtype"]),
        (TWO_SIMS, ["takes (input: Tensor)"]),
        (["--inputs", "model.pt", *TWO_SIMS], ["inputs model.pt", "torch.save"]),
        (["--input", "1x128"], ["no devices"]),
        (["--input", "1x128", "--device", "gpu:0=1GiB"], ["no device 'gpu:0'"]),
        (["--input", "1x128", "--device", "cuda:99"], ["cuda:99=8GiB"]),
        (["--input", "1x128", "--device", "sim:0=1KiB"], ["one node does not fit", "needs 130.0 KiB", "offer 1.0 KiB"]),
        (["--input", "1x128", "--method", "\x1b[2J", *TWO_SIMS], ["no method '\\x1b[2J'"]),
    ],
)
def test_a_bad_request_leaves_the_old_output(cleave, model, tmp_path, arguments, words):
    (tmp_path / "split.pt").write_text("old")
    message = cleave.error("split", "model.pt", *arguments, "-o", "split.pt")
    assert all(word in message for word in words), message
    assert (tmp_path / "split.pt").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt", "split.pt"]


def test_a_custom_operator_needs_its_library(cleave, tmp_path):
    torchvision = pytest.importorskip("torchvision")

    class Suppress(nn.Module):
        def forward(self, boxes, scores):
            return boxes[torch.ops.torchvision.nms(boxes, scores, 0.5)]

    torchscript.script(Suppress()).save(tmp_path / "nms.pt")
    request = ["nms.pt", "--input", "9x4", "--input", "9", "--device", "sim:0"]
    message = cleave.error("plan", *request)
    assert "torchvision::nms" in message and "--load-library" in message
    library = ["--load-library", next(Path(torchvision.__file__).parent.glob("_C*.so"))]
    if "libpython" in cleave.run("plan", *request, *library).stderr:  # PyPI's torchvision links to Python.
        python = Path(sysconfig.get_config_var("LIBDIR"), sysconfig.get_config_var("INSTSONAME"))
        if ".so" not in python.name or not python.exists():
            pytest.skip("this Python has no shared library")
        request += ["--load-library", python, "--load-library", Path(torch.__file__).parent / "lib/libtorch_python.so"]
    request += library
    assert cleave("plan", *request)["sizing"] == {"method": "upper_bound", "nodes": ["torchvision::nms"]}
    assert cleave("verify", *request)["largest_difference"] == 0
