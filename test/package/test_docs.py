"""Runs the examples in the README and in docs/, on a ResNet-18 and with simulated devices for CUDA's."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch_cleave
import torchscript

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks_in(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [text.replace("cuda:", "sim:") for language, text in found if language in languages]


def blocks(language):
    return [
        pytest.param(text, id=f"{page.stem}-{at}")
        for page in PAGES
        for at, text in enumerate(blocks_in(page, language))
    ]


def commands_in(page):
    """The page's calls of the command, in order, each with the output that the page shows for it."""
    steps = []
    for block in blocks_in(page, "sh", "console"):
        text = block.replace("\\\n", "")
        steps += re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M) or [(line, "") for line in text.splitlines()]
    # test_ranks.py has torchrun.
    return [(command, shown.strip()) for command, shown in steps if command.startswith("cleave ")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torchvision = pytest.importorskip("torchvision")
    path = tmp_path_factory.mktemp("docs")
    torchscript.script(torchvision.models.resnet18().eval()).save(path / "model.pt")
    torch.export.save(
        torch.export.export(torchvision.models.resnet18().eval(), (torch.ones(2, 3, 224, 224),)), path / "model.pt2"
    )
    subprocess.run(["make_resnet", path / "resnet18.pt"], check=True)
    plan = torch_cleave.plan(path / "model.pt", torch.ones(1, 3, 224, 224), devices=["sim:0=32MiB", "sim:1=32MiB"])
    (path / "plan.json").write_text(plan.to_json())
    (path / "edited.json").write_text(plan.moved({"fc": "cpu"}).to_json())
    return path


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)], ids=lambda page: page.stem)
def test_commands_print_what_the_docs_show(folder, page):
    for command, shown in commands_in(page):
        done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
        if shown.startswith("error: "):
            assert (done.returncode, done.stderr.strip()) == (1, shown)
        else:
            assert done.returncode == 0, done.stderr
            assert shown in ["", done.stdout.strip()], done.stdout


@pytest.mark.parametrize("text", blocks("python"))
def test_python_runs_and_its_modules_equal_the_original(folder, text, monkeypatch):
    monkeypatch.chdir(folder)
    model, x, devices = torchscript.load("model.pt"), torch.randn(1, 3, 64, 64), ["sim:0=32MiB", "sim:1=32MiB"]
    plan = torch_cleave.plan(model, x, devices=devices)
    torch_cleave.save(model, "split.pt", plan)
    names = {"torch": torch, "torch_cleave": torch_cleave, "model": model, "module": model, "x": x, "example": (x,)}
    names |= {"devices": devices, "plan": plan, "batches": [x, x], "config": json.dumps({"devices": devices})}
    names["device_map"] = {"layer1": 0, "layer4": 1}
    cores = str(min(os.sched_getaffinity(0)))
    text = re.sub(r'(?<="cores": ")[\d-]+', cores, text).replace("device_map=", "devices=devices, device_map=")
    with torch.no_grad():
        exec(text, names)
        for name in {"split", "fused"} & names.keys():
            torch.testing.assert_close(names[name].forward(x), names["model"](x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("text", blocks("json"))
def test_a_config_follows_its_schema(text):
    jsonschema = pytest.importorskip("jsonschema")
    name = "config" if text.startswith("{") else "plan"
    schema = json.loads((ROOT / f"schemas/{name}.schema.json").read_text()) | {"required": []}
    jsonschema.validate(json.loads(text if name == "config" else f"{{{text}}}"), schema)


def test_cpp_compiles():
    headers = [Path(torch.__file__).parent / "include", Path(torch.__file__).parents[4] / "include", ROOT / "include"]
    bodies = [re.sub("#include.*", "", each.values[0]) for each in blocks("cpp")]
    start = "(torch::jit::Module module, at::Tensor example, cleave::Config config) {{"
    source = "#include <cleave/cleave.h>\n" + "".join(f"void f{at}{start}{body}}}}}" for at, body in enumerate(bodies))
    command = [
        os.environ.get("CXX", "c++"),
        "-std=c++20",
        "-fsyntax-only",
        *(f"-I{each}" for each in headers),
        "-xc++",
        "-",
    ]
    assert bodies and subprocess.run(command, input=source, text=True).returncode == 0


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall("^#+ (.*)", target.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
