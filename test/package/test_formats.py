"""What users have stored must open in every later release. Never make the files in format1/ again: add a folder."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
import torch_cleave
from torch.testing import assert_close

STORED = Path(__file__).with_name("format1")
MODEL = STORED / "model.pt"
X = torch.linspace(-1, 1, 32).view(2, 16)


def test_a_stored_config_and_profile_give_a_plan_with_those_times(cleave):
    plan = cleave("plan", MODEL, "--config", STORED / "config.json")
    times = json.loads((STORED / "profile.json").read_text())["devices"][0]["times"]
    assert {node["name"]: node["measured"]["sim:0"] for node in plan["nodes"]} == times
    assert plan["modules"] == json.loads((STORED / "plan.json").read_text())["modules"]


def test_a_stored_plan_opens_whole_applies_and_can_be_edited():
    text = (STORED / "plan.json").read_text()
    plan = torch_cleave.Plan.from_json(text)
    assert json.loads(plan.to_json()).items() >= json.loads(text).items()
    assert torch_cleave.revise(MODEL, plan) == plan
    for each in [plan, plan.moved({"aten::linear": "cpu"})]:
        assert_close(torch_cleave.apply(MODEL, each)(X), torch_cleave.load(MODEL)(X))


def test_a_stored_split_and_a_stored_fused_module_run():
    expected = torch_cleave.load(MODEL)(X)
    split, fused = torch_cleave.load(STORED / "split.pt"), torch_cleave.load(STORED / "fused.pt")
    assert torch_cleave.plan_of(split) == torch_cleave.Plan.from_json((STORED / "plan.json").read_text())
    assert len(torch_cleave.groups_of(fused)) == 2
    with torch.no_grad(), torch_cleave.Pipeline(split) as pipeline:
        assert_close([split(X), fused(X), pipeline.submit(X).result()], [expected] * 3)


@pytest.mark.parametrize("what", ["config", "plan", "profile"])
def test_a_newer_document_is_refused(cleave, tmp_path, what):
    (tmp_path / "new.json").write_text(json.dumps({"format": 2, "novelty": 1}))
    message = cleave.error("plan", MODEL, "--input", "2x16", f"--{what}", "new.json")
    assert f"new.json: the {what} has format 2" in message and "upgrade Cleave" in message


@pytest.mark.parametrize(
    ("name", "old", "new"), [("split.pt", b'"format": 1', b'"format": 2'), ("fused.pt", b'"1;', b'"2;')]
)
def test_a_newer_module_is_refused(cleave, tmp_path, name, old, new):
    with zipfile.ZipFile(STORED / name) as source, zipfile.ZipFile(tmp_path / name, "w") as target:
        for record in source.namelist():
            target.writestr(record, source.read(record).replace(old, new))
    assert "has format 2" in cleave.error("run", name, "--input", "2x16")
