"""What a model's file holds beside the model, what an output replaces, and what verify may not let pass."""

import json
import zipfile

import pytest
import torch
import torch_cleave
import torchscript
from torch import nn
from torch.testing import assert_close

EXTRA = {"labels.json": b'["cat", "dog"]', "folder/table.bin": bytes(range(256))}
SPLIT = ["split", "net.pt", "--input=4x128"]
RANKS = ["--device=cpu", "--device=cpu@1", "--pin=0=cpu,1=cpu@1"]


def extra_files_of(path):
    found = dict.fromkeys(EXTRA, "")
    torchscript.load(path, map_location="cpu", _extra_files=found)
    return found


def test_every_output_keeps_the_extra_files(cleave, net, tmp_path):
    net.save(tmp_path / "net.pt", _extra_files=EXTRA)
    cleave(*SPLIT, *RANKS, "-o", "ranks.pt")
    cleave("prune", "net.pt", "--outputs=0", "-o", "pruned.pt")
    cleave("fuse", "net.pt", "--input=4x128", "-o", "fused.pt")
    torch_cleave.save(torch_cleave.split(tmp_path / "net.pt", torch.ones(128), devices=["cpu"]), tmp_path / "api.pt")
    cleave(*SPLIT, "--device=sim:0", "-o", "net.pt")
    torch_cleave.save(torch_cleave.load(tmp_path / "net.pt"), tmp_path / "again.pt")
    torch_cleave.load(tmp_path / "api.pt").save(tmp_path / "own.pt", _extra_files={"more": b"1"})
    torch_cleave.save(torch_cleave.load(tmp_path / "own.pt"), tmp_path / "own.pt")
    for name in ["own", "ranks.rank0", "ranks.rank1", "pruned", "fused", "api", "net", "again"]:
        assert extra_files_of(tmp_path / f"{name}.pt") == EXTRA, name


def test_a_mobile_file_is_refused_and_left_alone(cleave, net, tmp_path):
    with zipfile.ZipFile(tmp_path / "net.pt", "a") as file:
        file.writestr("net/bytecode.pkl", b"")
    before = (tmp_path / "net.pt").read_bytes()
    assert "mobile file" in cleave.error(*SPLIT, "--device=cpu", "-o", "net.pt")
    assert (tmp_path / "net.pt").read_bytes() == before


def test_a_split_replaces_the_files_of_an_earlier_one_and_no_others(cleave, net, tmp_path):
    def written():
        return sorted(path.name for path in tmp_path.glob("out*"))

    (tmp_path / "out.rank7.pt").write_text("notes")
    cleave(*SPLIT, *RANKS, "--device=cpu@2", "--pin=2=cpu@2", "-o", "out.pt")
    cleave(*SPLIT, *RANKS, "-o", "out.pt")
    assert written() == ["out.rank0.pt", "out.rank1.pt", "out.rank7.pt"]
    cleave(*SPLIT, "--device=cpu", "-o", "out.pt")
    assert written() == ["out.pt", "out.rank7.pt"]
    cleave(*SPLIT, *RANKS, "-o", "out.pt")
    assert written() == ["out.rank0.pt", "out.rank1.pt", "out.rank7.pt"]
    assert "is no split" in cleave.error(*SPLIT, *RANKS, "-o", "net.pt")
    assert_close(torchscript.load(tmp_path / "net.pt").state_dict(), net.state_dict())


@pytest.mark.parametrize("command", ["prune", "fuse"])
def test_no_output_replaces_the_inputs(cleave, net, tmp_path, command):
    torch.save((torch.ones(128),), tmp_path / "x.pt")
    assert "would overwrite the inputs" in cleave.error(command, "net.pt", "--inputs=x.pt", "-o", "x.pt")


def test_inputs_may_be_keywords(cleave, net, tmp_path):
    x = torch.randn(2, 128)
    torch.save({"input": x}, tmp_path / "right.pt")
    torch.save({"inptu": x}, tmp_path / "wrong.pt")
    cleave("run", "net.pt", "--inputs=right.pt", "-o", "y.pt")
    assert_close(torch.load(tmp_path / "y.pt", weights_only=False), net(x))
    assert "no argument 'inptu'" in cleave.error("run", "net.pt", "--inputs=wrong.pt")


def test_files_of_other_formats_are_named_with_a_conversion_that_works(cleave, net, tmp_path, monkeypatch):
    numpy, safetensors = pytest.importorskip("numpy"), pytest.importorskip("safetensors.torch")
    monkeypatch.chdir(tmp_path)
    x = torch.ones(2, 128)
    numpy.save("a.npy", x.numpy())
    numpy.savez_compressed("b.npz", input=x.numpy())
    safetensors.save_file({"input": x}, "c.safetensors")
    for path, kind in [("a.npy", "NumPy array"), ("b.npz", "NumPy archive"), ("c.safetensors", "safetensors file")]:
        message = cleave.error("run", "net.pt", "--inputs", path)
        assert kind in message
        names = {"torch": torch, "numpy": numpy, "safetensors": __import__("safetensors"), "path": path}
        exec(message.partition("convert them: ")[2], names)
        assert cleave("run", "net.pt", "--inputs=inputs.pt")["result"] == "float32[2, 128]"
    for path, text, kind in [("a.yml", "devices: [cpu]", "YAML"), ("b.TOML", 'devices = ["cpu"]', "TOML")]:
        (tmp_path / path).write_text(text)
        assert f"is {kind}" in cleave.error("plan", "net.pt", "--input=128", "--config", path)


class Logarithm(nn.Module):
    def forward(self, x):
        if x.device == torch.device("cuda:0"):
            x = x + 1
        return x.log().sum(1) + torch.arange(len(x), device=torch.device("cuda:0")).cuda()


def test_verify_runs_an_original_that_names_a_gpu_and_refuses_a_result_of_nan(cleave, tmp_path):
    torchscript.script(Logarithm()).save(tmp_path / "model.pt")
    torch.save((torch.rand(4, 64),), tmp_path / "positive.pt")
    assert cleave("verify", "model.pt", "--inputs=positive.pt", "--device=sim:0")["largest_difference"] == 0
    assert "all NaN" in cleave.error("verify", "model.pt", "--input=4x64", "--device=sim:0")


def test_verify_fails_if_a_device_passes_its_planned_peak(cleave, net):
    cleave(*SPLIT, "--device=sim:0", "-o", "split.pt")
    assert "more than the plan" in cleave.error("verify", "net.pt", "split.pt", "--input=5x128")


class Prompted(nn.Module):
    def forward(self, x, prompt: str, tokens: list[int], parts: dict[str, torch.Tensor], mode: str = "sum"):
        return (x * len(prompt) + len(tokens) + parts["bias"]).sum() if mode == "sum" else x


def test_no_number_in_a_list_or_a_dict_of_the_example_is_stored():
    class Spans(nn.Module):
        def forward(self, x, spans: list[tuple[int, int]], padded: list[int | None], counts: dict[int, float]):
            return x * (len(spans) + len(padded) + len(counts))

    model, example = torchscript.script(Spans()), (torch.ones(2), [(987654, 1)], [None, 987654], {987654: 1.0})
    for made in [torch_cleave.plan, torch_cleave.profile]:
        assert "987654" not in made(model, example, devices=["sim:0"]).to_json()


def test_no_text_or_token_of_the_example_is_stored_and_revise_asks_for_them(tmp_path):
    model, x = torchscript.script(Prompted()), torch.ones(2)
    example = x, "secret prompt", [987654321, 5], {"bias": x, "secret key": x}
    profile = torch_cleave.profile(model, example, devices=["sim:0"])
    plan = torch_cleave.plan(model, example, devices=["sim:0", "cpu"], profile=profile)
    torch_cleave.save(model, tmp_path / "split.pt", plan)
    for stored in [(tmp_path / "split.pt").read_bytes(), profile.to_json().encode(), plan.to_html().encode()]:
        assert b"secret" not in stored and b"987654321" not in stored
    assert '"bias"' in plan.to_json() and '"sum"' in plan.to_json()  # The model's code has these anyway.

    edited = plan.moved({"aten::mul": "sim:0"})
    with pytest.raises(torch_cleave.Error, match="give the example"):
        torch_cleave.apply(model, edited)
    assert_close(torch_cleave.apply(model, torch_cleave.revise(model, edited, example))(*example), model(*example))

    with_tokens = json.dumps(json.loads(profile.to_json().replace("[...]", "[987654321, 5]")))  # As format 1 has it.
    assert with_tokens.count("987654321") == 1
    stored = torch_cleave.Profile.from_json(with_tokens)
    assert torch_cleave.plan(model, example, devices=["sim:0", "cpu"], profile=stored) == plan
