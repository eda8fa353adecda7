"""Ordinary models with something unusual about them. The oracle is the unsplit module."""

import pytest
import torch
import torch_cleave
import torchscript
from torch import Tensor, nn
from torch.testing import assert_close

SIMS = ["sim:0", "sim:1"]
APART = {"first": "sim:0", "second": "sim:1"}


def saved_and_loaded(module, folder):
    torch_cleave.save(module, folder / "module.pt")
    return torch_cleave.load(folder / "module.pt")


def lacking(op):
    devices = [{"device": "sim:0", "unsupported_ops": [op]}, "sim:1"]
    return {"devices": devices, "strategy": "capability", "allows_single_node_partition": True}


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)


class Dither(Two):
    def forward(self, x):
        generator = torch.Generator()
        generator.manual_seed(3)
        noisy = self.first(x) + torch.randn(x.shape, generator=generator)
        return torch.bernoulli(torch.sigmoid(self.second(noisy) * 2), generator=generator)


@pytest.mark.parametrize("how", ["split", "fuse", "prune"])
def test_a_private_generator_draws_the_same_after_saving(tmp_path, how):
    model, x = Dither(), torch.randn(16, 4)
    scripted = torchscript.script(model)
    made = {
        "split": lambda: torch_cleave.split(scripted, x, devices=SIMS, pin=APART),
        "fuse": lambda: torch_cleave.fuse(scripted, x),
        "prune": lambda: torch_cleave.prune(scripted),
    }[how]()
    loaded = saved_and_loaded(made, tmp_path)
    for _ in range(3):
        assert_close(loaded(x), model(x))


@pytest.mark.parametrize("how", ["split", "fuse", "prune"])
def test_a_traced_generator_goes_on_from_its_state(how):
    generator, x = torch.Generator(), torch.zeros(4)

    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.rand(4, generator=generator), x + torch.rand(4, generator=generator)

    traced = torchscript.trace(Noise(), x, check_trace=False)
    made = {
        "split": lambda: torch_cleave.split(traced, x, devices=SIMS),
        "fuse": lambda: torch_cleave.fuse(traced, x),
        "prune": lambda: torch_cleave.prune(traced),
    }[how]()
    state = generator.get_state()
    expected = [Noise()(x) for _ in range(2)]
    generator.set_state(state)
    assert_close([made(x) for _ in range(2)], expected)


class Columns(nn.Module):
    def forward(self, y):
        return y[:, 1:3]


class Views(Two):
    def __init__(self):
        super().__init__()
        self.second = Columns()

    def forward(self, x):
        y = self.first(x)
        rows = [y[row] for row in range(len(y))]
        return y, self.second(y), self.second(x), rows, {"again": y}


@pytest.mark.parametrize("with_gradients", [False, True])
def test_results_that_view_one_another_or_an_input_still_do(tmp_path, with_gradients):
    model, x = Views(), torch.randn(3, 4)
    split = saved_and_loaded(torch_cleave.split(torchscript.script(model), x, devices=SIMS, pin=APART), tmp_path)
    for _ in range(3):
        with torch.set_grad_enabled(with_gradients):
            inputs = x.clone(), x.clone()
            expected, actual = model(inputs[0]), split(inputs[1])
            if with_gradients:
                for results in (expected, actual):
                    (results[0].square().sum() + results[1].sum() + results[3][1].sum()).backward()
                assert_close(split.first.weight.grad.cpu(), model.first.weight.grad)
        for _, part, of_input, rows, _ in (expected, actual):
            part.zero_(), of_input.add_(1), rows[2].sub_(1)
        assert_close((actual, inputs[1]), (expected, inputs[0]))
        assert actual[4]["again"] is actual[0]


HIDDEN_VIEWS = {
    "_reshape_from_tensor": lambda y: torch._reshape_from_tensor(y, torch.tensor([8])),
    "flatten_dense_tensors": lambda y: torch.ops.aten.flatten_dense_tensors([y]),
    "unflatten_dense_tensors": lambda y: torch.ops.aten.unflatten_dense_tensors(y.view(-1), [y])[0],
    "_saturate_weight_to_fp16": torch._saturate_weight_to_fp16,
}


@pytest.mark.parametrize("name", HIDDEN_VIEWS)
def test_a_write_through_a_view_that_its_schema_hides_shows_in_the_base(name):
    class Model(Two):
        def forward(self, x):
            y = self.first(x)
            HIDDEN_VIEWS[name](y).add_(1)
            return y * 2

    model, x = Model(), torch.randn(2, 4)
    traced = torchscript.trace(model, x, check_trace=False)
    assert_close(torch_cleave.split(traced, x, **lacking("aten::add_"))(x), traced(x))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, batch_first=True)

    def forward(self, x: Tensor, lengths: Tensor):
        packed = self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True))[0]
        padded, lengths = nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)
        return padded / torch._shape_as_tensor(padded)[0], lengths


def test_what_is_always_on_the_host_stays_there_for_a_caller_on_a_device():
    model, example = Packed(), (torch.randn(2, 3, 4), torch.tensor([3, 1]))
    on_device = tuple(each.to("sim:0") for each in example)
    padded, lengths = torch_cleave.split(torchscript.script(model), on_device, devices=["sim:0"])(*on_device)
    assert_close((padded.cpu(), lengths.cpu()), model(*example))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, x: Tensor, padding: Tensor):
        return self.encoder(x, src_key_padding_mask=padding)


def test_an_encoder_that_nests_its_padded_input_is_cut_between_its_layers():
    model = torchscript.script(Encoder().eval())
    example = torch.randn(2, 3, 8), torch.tensor([[False, False, False], [False, False, True]])
    pin = {"encoder.layers.0": "sim:0", "encoder.layers.1": "sim:1"}
    assert_close(torch_cleave.split(model, example, devices=SIMS, pin=pin)(*example), model(*example))


class Graph(Two):
    def forward(self, x: Tensor, adjacency: Tensor, quantized: list[Tensor]):
        return self.second(torch.mm(adjacency, self.first(x))) + quantized[0].dequantize()


def test_sparse_and_quantized_arguments_stay_on_the_host():
    model, x = Graph(), torch.randn(3, 4)
    example = x, torch.eye(3).flip(0).to_sparse(), [torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)]
    scripted = torchscript.script(model)
    plan = torch_cleave.plan(scripted, example, devices=SIMS, pin=APART)
    split = torch_cleave.apply(scripted, torch_cleave.Plan.from_json(plan.to_json()))
    assert_close(split(*example), model(*example))


class Flattens(nn.Module):
    def forward(self, planes):
        return planes.view(planes.size(0), 5, -1).sin()


class Expands(Flattens):
    def forward(self, image):
        planes = image.relu().permute(2, 0, 1).unsqueeze(1).expand(-1, 5, -1, -1)
        return planes.view(planes.size(0), 5, -1).sin()


def test_a_view_of_an_expanded_tensor_works_after_a_transfer():
    image = torch.randn(2, 3, 4)
    planes = image.permute(2, 0, 1).unsqueeze(1).expand(-1, 5, -1, -1)
    for model, x in [(Expands(), image), (Flattens(), planes)]:
        assert_close(torch_cleave.split(torchscript.script(model), x, **lacking("aten::expand"))(x), model(x))


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Sigmoid(), nn.BCELoss()

    def forward(self, x):
        return self.second(self.first(x), torch.ones_like(x))


class FullPrecision(Two):
    def forward(self, x):
        y = self.first(x)
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=False):
            return self.second(y)


@pytest.mark.parametrize("kind", [Loss, FullPrecision])
def test_a_none_attribute_and_a_disabled_autocast_cross_a_cut(tmp_path, kind):
    model, x = kind(), torch.randn(2, 4)
    split = torch_cleave.split(torchscript.script(model), x, devices=SIMS, pin=APART)
    for module in [split] * 3 + [saved_and_loaded(split, tmp_path)] * 3:
        assert_close(module(x), model(x))


@torchscript.interface
class Step(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class Indexed(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        for index in range(len(self.steps)):
            step: Step = self.steps[index]
            x = step.forward(x)
        return x


def test_the_advice_for_an_indexed_module_list_can_be_followed():
    model, x = Indexed(), torch.randn(2, 4)
    with pytest.raises(torch_cleave.Error, match=r"(?s)indexes a ModuleList.*trace"):
        torch_cleave.split(torchscript.script(model), x, devices=SIMS)
    assert_close(torch_cleave.split(torchscript.trace(model, x), x, devices=SIMS)(x), model(x))
