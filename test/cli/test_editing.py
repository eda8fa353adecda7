import json
import os

import pytest
import torch
import torchscript

LAYER = 4 * 129 * 128


def save(tmp_path, plan):
    (tmp_path / "edited.json").write_text(json.dumps(plan, indent=4))


def homes(plan):
    return {node.split("/")[0]: stage["device"] for stage in plan["stages"] for node in stage["nodes"]}


def test_a_moved_module_gets_the_figures_of_a_pinned_one_and_the_same_results(cleave, plan, tmp_path):
    assert plan["modules"] == {"0": "sim:0", "1": "sim:1", "2": "sim:1"}
    plan["modules"]["2"] = "SIM:0"
    save(tmp_path, plan)
    assert "these figures are from before" in cleave.run("show", "edited.json").stdout
    revised = cleave("split", "net.pt", "--plan", "edited.json", "-o", "split.pt")
    devices = ["--device", "sim:0=150KiB", "--device", "sim:1=300KiB"]
    pinned = cleave("plan", "net.pt", "--input", "4x128", *devices, "--pin", "0=sim:0,1=sim:1,2=sim:0")
    for key in ["devices", "stages", "transfers", "modules", "nodes"]:
        assert revised[key] == pinned[key]
    assert revised["objective"]["value"] == pytest.approx(pinned["objective"]["value"])
    assert [device["weight_bytes"] for device in revised["devices"]] == [2 * LAYER, LAYER]
    assert cleave("verify", "net.pt", "split.pt", "--input", "4x128")["largest_difference"] == 0
    assert "by an edit" in cleave.run("explain", "split.pt", "2").stdout


def test_an_inner_entry_a_stage_and_a_new_device_can_each_be_edited(cleave, plan, tmp_path):
    save(tmp_path, plan | {"modules": plan["modules"] | {"1.1": "sim:0"}})
    assert homes(cleave("plan", "net.pt", "--plan", "edited.json"))["1.1"] == "sim:0"
    save(tmp_path, plan | {"stages": [stage | {"device": "sim:1"} for stage in plan["stages"]]})
    assert set(cleave("plan", "net.pt", "--plan", "edited.json")["modules"].values()) == {"sim:1"}
    plan["devices"].append({"device": "sim:2", "memory": "1 MiB"})
    plan["modules"] |= {"0": "cpu", "2": "sim:2"}
    save(tmp_path, plan)
    revised = cleave("plan", "net.pt", "--plan", "edited.json", "-o", "edited.json")
    assert [stage["device"] for stage in revised["stages"]] == ["cpu", "sim:1", "sim:2"]
    assert cleave("verify", "net.pt", "--plan", "edited.json", "--input", "4x128")["largest_difference"] == 0


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda plan: plan["modules"].update({"1": "sim:0", "2": "sim:0"}), ["sim:0", "150.0 KiB"]),
        (lambda plan: plan["devices"][0].update(memory="60KiB"), ["sim:0", "60.0 KiB"]),
        (lambda plan: plan["modules"].update({"1.7": "sim:0"}), ["'1.7'", "nearest are: 1.0"]),
        (lambda plan: plan["modules"].update({"2": "sim:5"}), ["'sim:5'", "sim:0, sim:1"]),
        (lambda plan: plan["stages"].reverse(), ["1.0/aten::linear"]),
        (lambda plan: plan["stages"][1]["nodes"].pop(), ["2/aten::linear"]),
        (lambda plan: plan["devices"].pop(), ["sim:1"]),
        (lambda plan: plan["stages"][0].update(devise="sim:1"), ["plan.stages[0]", "nearest is 'device'"]),
        (lambda plan: (plan["stages"][0].update(device="sim:1"), plan["modules"].update({"2": "sim:0"})), ["both"]),
    ],
)
def test_a_broken_edit_is_explained_and_writes_nothing(cleave, plan, tmp_path, edit, words):
    edit(plan)
    save(tmp_path, plan)
    message = cleave.error("split", "net.pt", "--plan", "edited.json", "-o", "split.pt")
    assert all(word in message for word in words), message
    assert not (tmp_path / "split.pt").exists()


def test_an_edit_cannot_put_an_operator_where_it_is_not_supported(cleave, net, tmp_path):
    flags = ["--device", "sim:0", "--device", "cpu", "--unsupported-ops", "sigmoid"]
    plan = cleave("plan", "net.pt", "--input", "4x128", *flags)
    save(tmp_path, plan | {"modules": {"1": "sim:0"}})
    assert "1.1/aten::sigmoid cannot go on sim:0" in cleave.error("plan", "net.pt", "--plan", "edited.json")


def test_diff_tells_what_moved_and_what_that_costs(cleave, plan, tmp_path):
    assert "no node has moved" in cleave.run("diff", "plan.json", "plan.json").stdout
    save(tmp_path, plan | {"modules": plan["modules"] | {"2": "sim:0"}})
    cleave("split", "net.pt", "--plan", "edited.json", "-o", "split.pt")
    for later, stale in [("edited.json", True), ("split.pt", False)]:
        report = cleave("diff", "plan.json", later)
        assert (report["moves"], report["stale"]) == ([{"name": "2", "from": "sim:1", "to": "sim:0"}], stale)
    assert {"name": "stages", "before": 2, "after": 3} in report["figures"]


def test_explain_names_the_fallback_and_its_advice_holds(cleave, net):
    request = ["net.pt", "--input", "4x128", "--device", "sim:0=150KiB", "--device", "cpu"]
    lacking = ["--unsupported-ops", "aten::sigmoid"]
    report = cleave("explain", *request, *lacking)
    assert report["fallbacks"] == [{"op": "aten::sigmoid", "nodes": 1, "unsupported_on": ["sim:0"], "runs_on": ["cpu"]}]
    (place,) = cleave("explain", *request, *lacking, "1.1")["places"]
    assert place["device"] == "cpu" and "support" in place["why"]
    assert "nearest are: 1.0" in cleave.error("explain", *request, "1.9")
    best = cleave("explain", *request)["advice"][0]
    request[4] = f"sim:0={150 * 1024 + best['more_bytes']}"
    assert cleave("plan", *request)["objective"]["value"] == pytest.approx(best["value"])
    request[4] = "sim:0=1MiB"
    (help_,) = [each for each in cleave("explain", *request, *lacking)["advice"] if each["op"]]
    assert help_["op"] == "aten::sigmoid"
    assert help_["value"] == pytest.approx(cleave("plan", *request)["objective"]["value"])


def test_one_plan_fits_examples_that_peak_in_different_places(cleave, tmp_path):
    class Pair(torch.nn.Module):
        def forward(self, x, y):
            return (x @ x.t()).sum(), (y @ y.t()).sum()

    torchscript.script(Pair()).save(tmp_path / "pair.pt")
    # The second has the smaller inputs, and makes 256 KiB of them. The first makes 16 B.
    examples = ["--input", "2x512", "--input", "2x2", "--also-input", "2x2", "--also-input", "256x1"]
    devices = ["--device", "sim:0=100KiB", "--device", "sim:1=1MiB"]
    assert cleave("plan", "pair.pt", *examples[:4], *devices)["devices"][1]["peak_bytes"] == 0
    plan = cleave("split", "pair.pt", *examples, *devices, "-o", "split.pt")
    assert plan["devices"][1]["peak_bytes"] > 256 * 1024
    for index, shapes in enumerate([[(2, 512), (2, 2)], [(2, 2), (256, 1)]]):
        torch.save(tuple(map(torch.randn, shapes)), tmp_path / f"{index}.pt")
        assert cleave("verify", "pair.pt", "split.pt", "--inputs", f"{index}.pt")["largest_difference"] == 0
    assert cleave("plan", "pair.pt", "--inputs", "1.pt", "--inputs", "0.pt", *devices) == plan
    assert "2 --input" in cleave.error("plan", "pair.pt", *examples[:6], *devices)


def test_auto_finds_the_host_and_its_free_memory(cleave, net):
    host = cleave("plan", "net.pt", "--input", "4x128", "--device", "Auto")["devices"][-1]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert host["device"] == "cpu" and 2**20 < host["memory"] < total


def test_an_exported_device_map_gives_the_same_placement(cleave, plan, tmp_path):
    cleave("plan", "net.pt", "--plan", "plan.json", "--export-device-map", "map.json")
    assert json.loads((tmp_path / "map.json").read_text()) == {
        "device_map": {"0": 0, "1": 1, "2": 1},
        "max_memory": {"0": 150 * 1024, "1": 300 * 1024},
    }
    again = cleave("plan", "net.pt", "--input", "4x128", "--device-map", "map.json")
    assert again["modules"] == {"0": "cuda:0", "1": "cuda:1", "2": "cuda:1"}
    assert [device["memory"] for device in again["devices"]] == [150 * 1024, 300 * 1024]
