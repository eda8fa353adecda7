import contextlib
import html
import json
import os
import pty
import re
import shutil
import subprocess
from collections import OrderedDict
from xml.etree import ElementTree

import pytest
import torch
import torch_cleave
import torchscript
from torch import nn

NAMES = ["<img src=x onerror=document_title=1>", "<!--<script>", '"q" \\N &amp; {data}', "a\x1b[31m\tb\nc\u202e"]
SHOWN = [*NAMES[:3], "a\\x1b[31m\\x09b\\nc\\u202e"]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@pytest.fixture
def hostile(cleave, tmp_path):
    """A plan with a stage for each of NAMES, whose devices have such names too. TorchScript cannot save them all."""
    model = nn.Sequential()
    for name in NAMES:
        model.add_module(name, nn.Linear(64, 64))
    devices = [{"device": f"sim:{at}", "memory": "20KiB", "name": f"</script>{name}"} for at, name in enumerate(NAMES)]
    x = torch.ones(1, 64)
    (tmp_path / "plan.json").write_text(torch_cleave.plan(torchscript.trace(model, x), x, devices=devices).to_json())
    return cleave("show", "plan.json", "--report", "plan.html", "--dot", "plan.dot", "--trace", "trace.json")


def on_terminal(cleave, *arguments, **environment):
    reader, terminal = pty.openpty()
    environment = (
        {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"} | environment
    )
    with subprocess.Popen(["cleave", *arguments], cwd=cleave.folder, stdout=terminal, stderr=terminal, env=environment):
        os.close(terminal)
        text = b""
        with contextlib.suppress(OSError):
            while more := os.read(reader, 65536):
                text += more
    os.close(reader)
    return text.decode()


def in_browser(path, script):
    """What the body of a function returns on the page. No host name resolves, and any error in the page fails."""
    watch = "<script>errors = []; onerror = (error) => errors.push(error)</script>"
    ask = f"<script>document.documentElement.textContent = JSON.stringify([(() => {{{script}}})(), errors])</script>"
    probe = path.with_name("probe.html")
    probe.write_text(path.read_text().replace("<title>", watch + "<title>", 1) + ask)
    flags = ["--headless", "--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1200,900"]
    command = [program("chromium"), *flags, f"--user-data-dir={path.parent / 'browser'}", "--dump-dom", probe.as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    result, errors = json.loads(html.unescape(re.sub("<[^>]*>", "", page)))
    assert errors == []
    return result


def test_the_table_has_its_parts_and_a_bar_in_proportion(cleave, plan):
    done = cleave.run("show", "plan.json")
    for word in ["weights 64.5 KiB", "activations", "workspace", "of 150.0 KiB", "stage_1", "bottleneck", "estimated"]:
        assert word in done.stdout
    bar = re.search(r"sim:0 \[(.*)\]", done.stdout)[1]
    assert bar.count("#") == round(len(bar) * 64.5 / 150)
    assert "\x1b" not in done.stdout and done.stderr == ""


def test_colour_and_progress_are_for_a_terminal(cleave, net):
    request = ["net.pt", "--input", "4x128", "--device", "sim:0=150KiB", "--device", "sim:1=150KiB"]
    text = on_terminal(cleave, "split", *request, "-o", "split.pt")
    assert "\x1b[34m#" in text and all(f"\r{step}" in text for step in ["sizing", "searching", "writing"])
    assert "\rprofiling" in on_terminal(cleave, "profile", *request)
    assert "\x1b[34m" not in on_terminal(cleave, "plan", *request, NO_COLOR="1")
    assert "\x1b" not in on_terminal(cleave, "plan", *request, TERM="dumb")


def test_json_stays_json_when_the_model_prints(cleave, tmp_path):
    class Loud(nn.Module):
        def forward(self, x):
            print("hello")
            return x.relu() + 1

    torchscript.script(Loud()).save(tmp_path / "loud.pt")
    model, device = ["loud.pt", "--input", "2"], ["--device", "sim:0"]
    for command in [
        ["inspect", *model],
        ["run", *model],
        ["prune", *model, "-o", "pruned.pt"],
        ["fuse", *model, "-o", "fused.pt"],
        *([name, *model, *device] for name in ["profile", "plan", "verify", "explain"]),
        ["split", *model, *device, "-o", "split.pt"],
        ["show", "split.pt"],
        ["diff", "split.pt", "split.pt"],
    ]:
        assert isinstance(cleave(*command), dict)


def test_names_stay_text_in_json_and_within_80_columns_of_a_terminal(cleave, hostile):
    assert list(hostile["modules"]) == NAMES
    for command in [["show", "plan.json"], ["explain", "plan.json"], ["diff", "plan.json", "plan.json"]]:
        lines = cleave.run(*command).stdout.split("\n")
        assert len(lines) > 5 and all(line.isprintable() and len(line) <= 80 for line in lines), command
    torchscript.trace(nn.Sequential(OrderedDict({"\x1b[2J": nn.ReLU()})), torch.ones(1)).save(
        cleave.folder / "names.pt"
    )
    for done in [cleave.run("inspect", "names.pt", "--names"), cleave.run("explain", "plan.json", "\x1b[2J")]:
        assert "\\x1b" in done.stdout + done.stderr and "\x1b" not in done.stdout + done.stderr


def test_the_trace_has_letters_as_they_are_and_no_control_character():
    devices = [{"device": "sim:0", "name": "größe\x1b"}]
    text = torch_cleave.plan(torchscript.script(nn.Linear(2, 2)), torch.ones(2), devices=devices).to_trace()
    assert "größe" in text and "größe\\x1b" in json.loads(text)["traceEvents"][1]["args"]["name"]


def test_graphviz_draws_the_names_as_they_are(hostile, tmp_path):
    done = subprocess.run([program("dot"), "-Tsvg", tmp_path / "plan.dot"], capture_output=True, check=True)
    texts = [each.text for each in ElementTree.fromstring(done.stdout).findall(".//{*}text")]
    assert set(SHOWN) <= set(texts) and done.stderr == b""


def test_the_page_shows_the_names_as_they_are(hostile, tmp_path):
    script = """return [[...document.querySelectorAll("#tree button")].map((each) => each.textContent),
                        document.images.length, document.querySelectorAll("#graph .stage").length]"""
    assert in_browser(tmp_path / "plan.html", script) == [SHOWN, 0, len(NAMES)]


def test_the_page_folds_searches_and_colours_by_device(cleave, plan, tmp_path):
    cleave("show", "plan.json", "--report", "plan.html")
    script = """
        const all = (query) => [...document.querySelectorAll(query)];
        const rows = () => all("#tree td:first-child").map((cell) => cell.title);
        const fills = all("#graph .stage rect").map((box) => box.getAttribute("fill"));
        const seen = { folded: rows(), colours: new Set(fills).size,
                       charts: [all("#schedule .stage").length, all("#memory path").length],
                       fetched: performance.getEntriesByType("resource").length };
        all("#tree button")[1].click();
        seen.unfolded = rows();
        all("#search")[0].value = "SIGMOID";
        all("#search")[0].dispatchEvent(new Event("input"));
        seen.found = rows();
        all("#graph .stage")[0].dispatchEvent(new Event("click"));
        return { ...seen, chosen: rows() };
    """
    assert in_browser(tmp_path / "plan.html", script) == {
        "folded": ["0", "1", "2"],
        "colours": 2,
        "charts": [2, 2],
        "fetched": 0,
        "unfolded": ["0", "1", "1.0", "1.1", "2"],
        "found": ["1.1/aten::sigmoid"],
        "chosen": plan["stages"][0]["nodes"],
    }


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.second(self.first(x.sin()).cos()).tanh()


def test_the_page_opens_on_modules_with_loose_operators_in_one_row(tmp_path):
    x = torch.ones(1, 64)
    model = torchscript.trace(nn.Sequential(OrderedDict(block=Block())), x)
    devices = [{"device": "sim:0", "unsupported_ops": ["cos"]}, {"device": "sim:1", "unsupported_ops": ["sin"]}]
    (tmp_path / "plan.html").write_text(torch_cleave.plan(model, x, devices=devices).to_html())
    script = """
        const rows = () => [...document.querySelectorAll("#tree td:first-child")].map((cell) => cell.textContent);
        const seen = { opened: rows() };
        document.querySelector("#tree .loose").click();
        seen.unfolded = rows();
        document.getElementById("fold").click();
        document.getElementById("cuts").click();
        seen.cuts = rows();
        document.getElementById("search").value = "block";
        document.getElementById("search").dispatchEvent(new Event("input"));
        return { ...seen, count: document.getElementById("count").textContent };
    """
    modules = ["block", "first", "second", "3 operators"]
    whole = [*modules, "aten::sin", "aten::cos", "aten::tanh"]
    seen = in_browser(tmp_path / "plan.html", script)
    assert seen == {"opened": modules, "unfolded": whole, "cuts": whole, "count": "1 found"}


def test_long_names_lose_only_whole_parts_in_the_table_and_on_the_page(tmp_path):
    model = nn.Sequential(*(Block() for _ in range(4)))
    words = ["feed_forward_network", "transformer_blocks", "language_decoder", "pretrained_backbone"]
    for word in words:
        model = nn.Sequential(OrderedDict({word: model}))
    x, devices = torch.ones(1, 64), [f"sim:{at}=20KiB" for at in range(8)]
    plan = torch_cleave.plan(torchscript.trace(model, x), x, devices=devices)
    (tmp_path / "plan.html").write_text(plan.to_html())
    script = 'return [...document.querySelectorAll("#graph .stage text")].map((each) => each.textContent).join(" ")'
    known = {*words, "first", "second", "aten", "linear", "sin", "cos", "tanh"}
    for text in [str(plan), in_browser(tmp_path / "plan.html", script)]:
        short = [word for word in text.split() if ".." in word and word != "..."]
        assert short and all(re.search(r"\d", name) for name in short)
        assert set(re.findall("[a-z_]+", " ".join(short))) <= known


def test_the_page_of_10000_nodes_holds_only_what_is_in_view(cleave, tmp_path):
    torchscript.trace(lambda x: sum([x] * 10000, x), torch.ones(2), check_trace=False).save(str(tmp_path / "long.pt"))
    cleave("plan", "long.pt", "--input", "2", "--device", "sim:0", "--report", "plan.html")
    script = 'return [document.getElementById("count").textContent, document.querySelectorAll("*").length < 3000]'
    assert in_browser(tmp_path / "plan.html", script) == ["10000 nodes", True]


def test_a_trace_has_the_predicted_and_the_measured_schedule(cleave, plan, tmp_path):
    cleave("split", "net.pt", "--plan", "plan.json", "-o", "split.pt")
    cleave("run", "split.pt", "--input", "4x128", "--trace", "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    processes = {each["args"]["name"]: each["pid"] for each in events if each["name"] == "process_name"}
    predicted, measured = (
        sorted(
            (each for each in events if (each.get("cat"), each["pid"]) == ("stage", pid)), key=lambda each: each["ts"]
        )
        for pid in [processes["predicted"], processes["measured"]]
    )
    times = [pytest.approx(1e6 * stage["time"], abs=2e-3) for stage in plan["stages"]]
    assert [each["dur"] for each in predicted] == times
    assert [each["name"] for each in measured] == ["stage_0", "stage_1"] * 5
