import html
import re

import pytest
import torch
import torch_cleave
import torchscript
from torch import nn

SIMS = ["sim:0=150KiB", "sim:1=300KiB"]


def layers():
    return torchscript.script(nn.Sequential(*(nn.Linear(128, 128) for _ in range(3))).eval())


def test_a_moved_module_lands_on_its_device():
    model, example = layers(), torch.randn(4, 128)
    plan = torch_cleave.plan(model, example, devices=SIMS, pin={"0": "sim:1", "1": "sim:1", "2": "sim:1"})
    edited = plan.moved({"1": "sim:0"})
    split = torch_cleave.apply(model, edited)
    assert [str(split.state_dict()[f"{at}.weight"].device) for at in range(3)] == ["sim:1", "sim:0", "sim:1"]
    assert torch.equal(split(example), model(example))
    revised = torch_cleave.revise(model, edited)
    assert torch_cleave.plan_of(split) == revised == torch_cleave.revise(model, revised)
    assert re.search(r"^1 +sim:1 +sim:0$", plan.diff(revised), re.MULTILINE)
    assert revised.explain("1").startswith("on sim:0: 1")
    with pytest.raises(torch_cleave.Error, match="cannot run"):
        torch_cleave.revise(model, edited, torch.randn(4000, 128))


def test_a_plan_for_several_examples_is_that_of_the_largest():
    model, examples = layers(), [torch.randn(size, 128) for size in (1, 40, 7)]
    several = torch_cleave.plan(model, examples=examples, devices=SIMS)
    assert several.devices == torch_cleave.plan(model, examples[1], devices=SIMS).devices


def test_jupyter_gets_the_page_in_a_sandbox():
    plan = torch_cleave.plan(layers(), torch.randn(4, 128), devices=SIMS)
    page = re.fullmatch(r'<iframe [^>]*sandbox="allow-scripts" srcdoc="([^"<]*)"[^>]*></iframe>', plan._repr_html_())[1]
    assert html.unescape(page) == plan.to_html()


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


@pytest.mark.parametrize("tied", [False, True])
def test_a_device_map_from_accelerate_splits_a_model_and_goes_back(tied):
    accelerate, transformers = pytest.importorskip("accelerate"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, tie_word_embeddings=tied, **sizes)
    model, tokens = Logits(transformers.LlamaForCausalLM(config)).eval(), torch.randint(256, (1, 8))
    device_map = accelerate.infer_auto_device_map(
        model, {0: "500KiB", 1: "500KiB", "cpu": "1GiB"}, no_split_module_classes=["LlamaDecoderLayer"]
    )
    assert set(device_map.values()) == {0, 1, "cpu"}
    traced = torchscript.trace(model, tokens, check_trace=False)
    limits = {0: "500KiB", 1: "500KiB"}
    plan = torch_cleave.plan(traced, tokens, devices=["sim:0", "sim:1"], device_map=device_map, max_memory=limits)
    split = torch_cleave.apply(traced, plan)
    assert torch.equal(split(tokens), traced(tokens))

    def home(name, entries):
        return entries[max((key for key in entries if f"{name}.".startswith(f"{key}.")), key=len)]

    exported = torch_cleave.to_accelerate(traced, plan)
    accelerate.utils.check_device_map(model, exported["device_map"])
    assert exported["max_memory"] == {0: 500 * 1024, 1: 500 * 1024}
    for name, weight in split.named_parameters():
        assert home(name, exported["device_map"]) == home(name, device_map)
        assert str(weight.device).removeprefix("sim:") == str(home(name, device_map))


@pytest.mark.parametrize(("device_map", "words"), [({"7": 0}, "nearest"), ({"0": 5}, "sim:5")])
def test_a_device_map_that_cannot_be_followed_says_why(device_map, words):
    with pytest.raises(torch_cleave.Error, match=words):
        torch_cleave.plan(layers(), torch.randn(4, 128), devices=SIMS, device_map=device_map)


def test_accelerate_runs_an_exported_map_or_the_refusal_says_what_to_keep_together():
    accelerate, transformers = pytest.importorskip("accelerate"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = Logits(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))).eval()
    tokens = torch.randint(256, (1, 8))
    traced, expected = torchscript.trace(model, tokens, check_trace=False), model(tokens)

    def export(first, second):
        pin = {f"model.model.layers.{first}": "sim:0", f"model.model.layers.{second}": "sim:1"}
        blocks = ["model.model.layers.0", "model.model.layers.1"] * ("." not in first)
        plan = torch_cleave.plan(traced, tokens, devices=["sim:0", "sim:1"], pin=pin, keep_together=blocks)
        return torch_cleave.to_accelerate(traced, plan)["device_map"]

    with pytest.raises(torch_cleave.Error, match=r"keep_together on model\.model\.layers\.0 "):
        export("0.self_attn", "0.mlp")
    places = {path: f"sim:{place}" for path, place in export("0", "1").items()}
    assert set(places.values()) == {"sim:0", "sim:1"}
    accelerate.dispatch_model(model, places)
    assert torch.equal(model(tokens).cpu(), expected)


class Quadratic(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        y = self.a(x)
        return self.b(torch.softmax(y @ y.transpose(1, 2), -1) @ y)


def test_an_edited_plan_is_sized_on_each_of_its_examples():
    model, examples = torchscript.script(Quadratic()), [torch.randn(256, 8, 8), torch.randn(1, 1024, 8)]
    plan = torch_cleave.plan(model, examples=examples, devices=["sim:0", "sim:1"])
    for _ in range(5):  # The scores of the long example, and their softmax, take 4 MiB each.
        assert torch_cleave.revise(model, plan.moved({"b": "sim:1"})).devices[0]["peak_bytes"] > 8 << 20
