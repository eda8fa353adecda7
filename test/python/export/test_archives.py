"""The command on .pt2 files: whole, from other versions of torch, and damaged."""

import os
import random
from pathlib import Path

import pytest
import torch
import torch_cleave
from exporting import editing_json, export, rewrite_archive
from stored.make import Sample, example
from torch import nn
from torch.testing import assert_close

STORED = sorted(Path(__file__).with_name("stored").glob("*.pt2"))
DEVICES = ["--device", "sim:0=100KiB", "--device", "sim:1=100KiB"]


@pytest.fixture
def net(tmp_path):
    """net.pt2, of which each of the two layers has 64.5 KiB."""
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Sigmoid(), nn.Linear(128, 128)).eval()
    torch.export.save(export(model, torch.randn(4, 128), dynamic=[{0: torch.export.Dim.DYNAMIC}]), tmp_path / "net.pt2")
    return model


@pytest.mark.parametrize("output", ["split.pt", "split.pt2"])
def test_the_command_splits_verifies_and_runs_it_on_its_own_example(cleave, net, output):
    plan = cleave("split", "net.pt2", *DEVICES, "-o", output)
    assert plan["examples"][0]["arguments"][0]["shape"] == [4, 128]
    assert (plan["modules"]["0"], plan["modules"]["3"]) == ("sim:0", "sim:1")
    assert cleave("verify", "net.pt2", output)["largest_difference"] == 0
    assert cleave("show", output)["stages"] == plan["stages"]
    cleave("run", output, "--input", "2x128")


def test_the_command_inspects_profiles_prunes_and_fuses_it(cleave, net, tmp_path):
    assert "aten::sigmoid" in str(cleave("inspect", "net.pt2"))
    assert "3/aten::linear" in cleave("profile", "net.pt2", "--device", "cpu")["devices"][0]["times"]
    cleave("prune", "net.pt2", "--outputs", "1", "-o", "pruned.pt")
    cleave("fuse", "net.pt2", "-o", "fused.pt")
    x = torch.randn(7, 128)
    assert_close([torch_cleave.load(tmp_path / name)(x) for name in ("pruned.pt", "fused.pt")], [net[:2](x), net(x)])


def test_without_sample_inputs_the_hints_are_the_example(cleave, net, tmp_path):
    rewrite_archive(tmp_path / "net.pt2", tmp_path / "bare.pt2", "sample_inputs/model.pt", lambda _: b"")
    assert cleave("plan", "bare.pt2", *DEVICES) == cleave("plan", "net.pt2", *DEVICES)


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_file_of_another_torch_imports(path):
    split, model = torch_cleave.split(path, devices=["sim:0"]), Sample().eval()
    for rows in (2, 5):
        assert_close(split(*example(rows)), model(*example(rows)))


def first_node(program):
    return program["graph_module"]["graph"]["nodes"][0]


def editing_program(edit):
    return "models/model.json", editing_json(edit)


def editing_weight(edit):
    return "model_weights_config.json", editing_json(lambda table: edit(table["config"]["0.weight"]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (editing_program(lambda it: it["schema_version"].update(major=9)), "major version 9"),
        (editing_program(lambda it: first_node(it)["inputs"][0].update(arg={"as_novelty": 1})), "'as_novelty'"),
        (editing_program(lambda it: first_node(it).update(target="torch.ops.my.op.default")), "custom operator my::op"),
        (editing_program(lambda it: it.update(guards_code=["open('file')"])), "cannot be checked"),
        (editing_weight(lambda it: it.update(use_pickle=True)), "'0.weight' is pickled"),
        (editing_weight(lambda it: it["tensor_meta"].update(storage_offset={"as_int": 1})), "'0.weight' is larger"),
        (("models/model.json", lambda text: text[:-50]), "may be damaged"),
        (("weights/weight_0", lambda _: None), "lacks data/weights/weight_0"),
        (("weights/weight_0", lambda data: data[:100]), "'0.weight' is larger"),
    ],
)
def test_a_damaged_or_unknown_archive_gets_a_short_error(cleave, net, tmp_path, damage, message):
    rewrite_archive(tmp_path / "net.pt2", tmp_path / "bad.pt2", *damage)
    assert message in cleave.error("plan", "bad.pt2", *DEVICES)


def test_an_archive_that_is_cut_off_gets_a_short_error(cleave, net, tmp_path):
    os.truncate(tmp_path / "net.pt2", 100_000)
    assert "cut off" in cleave.error("plan", "net.pt2", *DEVICES)


def places_in(document):
    """Each value of a JSON document, as its container and its key."""
    for key in range(len(document)) if isinstance(document, list) else document:
        yield document, key
        if isinstance(document[key], list | dict):
            yield from places_in(document[key])


def mutate(document, rng):
    places = list(places_in(document))
    container, key = rng.choice(places)
    if rng.random() < 0.2:
        del container[key]
        return
    # A value that has the same key elsewhere mostly gets past the reader, and so reaches the translation.
    alike = [other[own] for other, own in places if own == key and not isinstance(other[own], list | dict)]
    container[key] = rng.choice(alike if alike and rng.random() < 0.7 else [None, -1, 0, 2**62, 1e308, "", "x", [], {}])


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("CLEAVE_FUZZ_SEEDS", "0:4").split(":"))))
def test_a_mutated_archive_is_planned_or_gets_a_short_error(seed, tmp_path):
    rng = random.Random(seed)
    for _ in range(50):
        record = rng.choice(["models/model.json"] * 4 + ["model_weights_config.json"])
        rewrite_archive(rng.choice(STORED), tmp_path / "bad.pt2", record, editing_json(lambda it: mutate(it, rng)))
        try:
            assert torch_cleave.plan(tmp_path / "bad.pt2", devices=["cpu"]).devices[0]["name"] == "cpu"
        except torch_cleave.Error as error:
            assert len(str(error).splitlines()) <= 6 and "frame #" not in str(error)
            assert "INTERNAL ASSERT" not in str(error)
