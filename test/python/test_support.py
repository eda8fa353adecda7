import torch
import torch_cleave
import torchscript
from torch import nn
from torch.testing import assert_close


def test_a_predicate_judges_each_node_by_its_tensors():
    model, x = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 4), nn.ReLU()).eval(), torch.randn(2, 4)
    seen = []

    def narrow(node):
        seen.append(node)
        return node.op != "aten::relu" or node.inputs[0].sizes[1] < 64

    devices = [{"device": "sim:0", "supports": narrow, "dtypes": [torch.float32]}, "cpu"]
    traced = torchscript.trace(model, x)
    split = torch_cleave.split(traced, x, devices=devices, strategy="capability", allows_single_node_partition=True)
    plan = torch_cleave.plan_of(split)
    assert [stage["nodes"] for stage in plan.stages if stage["device"] == "cpu"] == [["1/aten::relu"]]
    assert plan.reasons["1/aten::relu"] == "is not supported on sim:0, by its supports"
    assert seen[0].module == "0" and seen[0].outputs == (torch_cleave.TensorInfo(torch.float32, (2, 64), 512),)
    assert_close(split(x), model(x))


def test_the_command_takes_the_same_keys(cleave, tmp_path):
    model = torchscript.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.ReLU(), nn.Linear(4, 4), nn.Sigmoid()))
    model.save(tmp_path / "model.pt")
    flags = ["--device=sim:0", "--device=cpu", "--strategy=capability", "--unsupported-ops=relu,erf", "--pin=4=cpu"]
    plan = cleave("plan", "model.pt", "--input=2x4", *flags)
    assert [(stage["device"], len(stage["nodes"])) for stage in plan["stages"]] == [("sim:0", 2), ("cpu", 3)]
    assert {"why": "was in too small a group on an earlier device", "nodes": ["3/aten::linear"]} in plan["reasons"]
