import io
import json
import subprocess
import sys

import pytest
import torch
import torch_cleave
import torchscript
from torch import nn


def reloaded(module):
    file = io.BytesIO()
    torchscript.save(module, file)
    file.seek(0)
    return torchscript.load(file)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(), nn.Linear(8, 2)).eval()


@pytest.mark.parametrize("form", ["script", "trace"])
def test_each_child_equals_torchvisions_extractor_with_no_more_weights(form):
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    model, x = sys.modules["torchvision"].models.resnet18().eval(), torch.randn(1, 3, 32, 32)
    module = torchscript.script(model) if form == "script" else torchscript.trace(model, x)
    for name, _ in model.named_children():
        extractor = extraction.create_feature_extractor(model, [name])
        head = torch_cleave.prune(module, outputs=[name])
        assert torch.equal(head(x), extractor(x)[name])
        assert set(head.state_dict()) <= set(extractor.state_dict())
        assert torch.equal(torch_cleave.prune(module, inputs=[name])(head(x)), model(x))


def test_a_language_models_layers_give_what_hooks_see():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=3, n_embd=16, n_head=2, vocab_size=50, use_cache=False)

    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.lm = transformers.GPT2LMHeadModel(config)

        def forward(self, tokens):
            return self.lm(input_ids=tokens).logits

    model, tokens, seen = Logits().eval(), torch.randint(50, (1, 6)), []
    traced = torchscript.trace(model, tokens, check_trace=False)
    for block in model.lm.transformer.h:
        block.register_forward_hook(lambda _module, _inputs, out: seen.append(out[0] if type(out) is tuple else out))
    model(tokens)
    pruned = reloaded(torch_cleave.prune(traced, [f"lm.transformer.h.{layer}" for layer in (1, 0)]))
    torch.testing.assert_close(pruned(tokens), (seen[1], seen[0]))
    assert not any(".h.2." in name or "lm_head" in name for name in pruned.state_dict())


def test_a_number_is_a_position_and_a_text_is_a_child():
    module, x = torchscript.script(mlp()), torch.randn(3, 4)
    assert torch.equal(torch_cleave.prune(module, 0)(x), module(x))
    assert torch.equal(torch_cleave.prune(module, "0")(x), getattr(module, "0")(x))
    assert torch.equal(torch.ops.cleave.prune(module, ["0"]).forward(x), getattr(module, "0")(x))
    for wrong, message in [({"0", "1"}, "no order"), ([1.5], "names or positions"), (["5x"], "nearest")]:
        with pytest.raises(torch_cleave.Error, match=message):
            torch_cleave.prune(module, wrong)


def test_a_pruned_module_still_trains_and_a_tail_draws_where_its_head_stopped():
    model = nn.Sequential(*mlp(), nn.Dropout()).train()
    module, x = torchscript.script(model), torch.randn(6, 4)
    head, tail = torch_cleave.prune(module, "3"), torch_cleave.prune(module, inputs="3")
    with torch.enable_grad():
        torch.manual_seed(1)
        tail(head(x)).square().sum().backward()
        torch.manual_seed(1)
        model(x).square().sum().backward()
    torch.testing.assert_close(getattr(head, "0").weight.grad, model[0].weight.grad)
    torch.testing.assert_close(getattr(head, "1").running_mean, model[1].running_mean)
    torch.testing.assert_close(tail.eval()(head.eval()(x)), model.eval()(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head, self.other = nn.LSTM(4, 4), nn.Linear(4, 2), nn.Linear(4, 2)
        self.labels = ["no", "yes"]

    def forward(self, x, scale: float = 2.0):
        with torch.no_grad():
            steps, (last, _) = self.rnn(x)
        return {"steps": self.head(steps) * scale, "last": self.other(last)}


def test_tuples_are_cut_whole_or_in_part_and_defaults_and_labels_stay():
    model, x = Recurrent().eval(), torch.randn(5, 1, 4)
    module = torchscript.script(model)
    steps = reloaded(torch_cleave.prune(module, "[steps]"))
    torch.testing.assert_close(steps(x), model(x)["steps"])
    assert steps.labels == ["no", "yes"]
    assert not hasattr(steps, "other")
    whole = reloaded(torch_cleave.prune(module, inputs=["rnn", "scale"]))
    torch.testing.assert_close(whole(model.rnn(x)), model(x))
    part = reloaded(torch_cleave.prune(module, "other", inputs="rnn[1][0]"))
    torch.testing.assert_close(part(rnn_1_0_out=model.rnn(x)[1][0]), model(x)["last"])
    with torch.enable_grad():
        assert not torch_cleave.prune(module, "rnn[0]")(x).requires_grad
        assert torch.is_grad_enabled()


def test_a_quantized_module_keeps_only_its_packed_weights_in_use():
    model = torch.ao.quantization.quantize_dynamic(mlp(), {nn.Linear})
    x = torch.randn(3, 4)
    head = reloaded(torch_cleave.prune(torchscript.script(model), "2"))
    assert torch.equal(head(x), model[:3](x))
    assert not hasattr(head, "4")


def test_a_submodules_hook_counts_as_its_call_and_the_roots_is_refused():
    def doubled(module, inputs: tuple[torch.Tensor], out: torch.Tensor) -> torch.Tensor:
        return out * 2

    model, x = mlp(), torch.randn(3, 4)
    model[0].register_forward_hook(doubled)
    assert torch.equal(torch_cleave.prune(torchscript.script(model), "0")(x), model[0](x))
    model.register_forward_hook(doubled)
    with pytest.raises(torch_cleave.Error, match="has hooks"):
        torch_cleave.prune(torchscript.script(model), "0")


def test_the_command_lists_names_and_writes_a_smaller_file_for_stock_pytorch(tmp_path, cleave):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 20_000)).eval(), torch.ones(1, 4)
    torchscript.save(torchscript.freeze(torchscript.script(model)), tmp_path / "frozen.pt")
    torchscript.save(torchscript.script(model), tmp_path / "model.pt")
    assert cleave.run("inspect", "model.pt", "--names").stdout.split()[:5] == ["input", "0", "1", "2", "0/aten::linear"]
    assert "after freezing" in cleave.error("prune", "frozen.pt", "--outputs", "tanh", "-o", "head.pt")
    assert not (tmp_path / "head.pt").exists()

    report = cleave("prune", "frozen.pt", "--outputs", "aten::tanh", "--input", "1x4", "-o", "head.pt")
    assert (report["weight_bytes"], report["result"]) == ((4 * 8 + 8) * 4, "float32[1, 8]")
    assert (tmp_path / "head.pt").stat().st_size < 10_000
    report = cleave("prune", "model.pt", "--new-inputs", "1", "--input", "1x4", "-o", "tail.pt")
    assert (report["method"], report["inputs"]) == ("forward(_1_out: Tensor) -> Tensor", ["float32[1, 8]"])
    code = "import torch; from torchscript import load\n"
    code += "print(load('tail.pt')(load('head.pt')(torch.ones(1, 4)))[0, :9].tolist())"
    printed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    torch.testing.assert_close(torch.tensor(json.loads(printed.stdout)), model(x)[0, :9])


def test_the_index_answers_and_edits_by_name():
    model, x = mlp(), torch.randn(3, 4)
    index = torch_cleave.DependencyIndex(torchscript.script(model))
    assert index.writers("1/aten::batch_norm") == ["1/aten::batch_norm", "2/aten::relu_"]
    assert index.writers("1.running_mean") == []
    assert index.readers("0.weight") == ["0/aten::linear"]
    assert index.between(["2/aten::relu_"]).outputs == ["4/aten::linear"]
    region = next(node for node in index.nodes() if index.blocks(node))
    assert (index.blocks(region)[0].parent, index.blocks(region)[0].owner, index.owner) == (index, region, None)
    with pytest.raises(torch_cleave.Error, match="does not read it"):
        index.crop_input("4/aten::linear", "0.weight")

    index.crop_input("0/aten::linear", "0.bias")
    index.want(["2/aten::relu_"])
    for node in reversed(index.nodes()):
        if index.should_remove(node):
            index.remove(node, reserved=["4.bias"] if "4.bias" in index.reads(node) else [])
    edited = reloaded(index.module())
    torch.testing.assert_close(edited(x), model[1:3](x @ model[0].weight.T))
    assert [name for name in edited.state_dict() if name[0] in "04"] == ["0.weight", "4.bias"]


def grown(cache: tuple[list[torch.Tensor] | None, list[int] | None], x: torch.Tensor):
    tensors, sizes = cache
    if tensors is not None and sizes is not None:
        tensors.append(x + 1)
        sizes.append(2)


class GrowsThroughATuple(nn.Module):
    def forward(self, x):
        tensors, sizes = [x], [x.size(0)]
        grown((tensors, sizes), x)
        return tensors[-1] * len(sizes)


class Saliency(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        y = x.clone().requires_grad_()
        self.layer(y).sum().backward()
        return y.grad


def test_a_write_behind_a_cast_and_a_backward_pass_stay():
    x, grows, saliency = torch.ones(2, 4), GrowsThroughATuple(), Saliency()
    assert torch.equal(torch_cleave.prune(torchscript.script(grows))(x), grows(x))
    assert torch.equal(torch_cleave.split(torchscript.script(grows), x, devices=["sim:0"])(x), grows(x))
    with torch.enable_grad():
        assert torch.equal(torch_cleave.prune(torchscript.script(saliency))(x), saliency(x))


def test_a_recurrent_layer_keeps_its_parameters():
    model, x = Recurrent().eval(), torch.randn(5, 1, 4).double()
    pruned = torch_cleave.prune(reloaded(torchscript.script(model)), "rnn[0]")
    assert list(pruned.state_dict()) == [f"rnn.{name}" for name in model.rnn.state_dict()]
    torch.testing.assert_close(pruned.double()(x), model.double().rnn(x)[0])


class Reordered(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.features = nn.LSTM(4, 4), nn.Identity()

    def forward(self, x):
        output, (hidden, cell) = self.lstm(x)
        return cell * 2 + self.features(hidden) + output


@pytest.mark.parametrize("load", [lambda module: module, reloaded])
def test_what_tracing_lost_of_a_modules_result_is_refused_and_its_nodes_serve(load):
    model, x = Reordered(), torch.randn(1, 1, 4)
    traced, scripted = load(torchscript.trace(model, x)), load(torchscript.script(model))
    with pytest.raises(torch_cleave.Error, match="features returns nothing"):
        torch_cleave.prune(traced, outputs=["features"])
    with pytest.raises(torch_cleave.Error, match=r"(?s)another order.*lstm/aten::lstm\[0\]"):
        torch_cleave.prune(traced, outputs=["lstm[0]"])
    for module, name in [(traced, "lstm/aten::lstm[0]"), (scripted, "lstm[0]")]:
        assert torch.equal(torch_cleave.prune(module, outputs=[name])(x), model.lstm(x)[0])
