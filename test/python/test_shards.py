"""Models with an operator that is too large for a device, as users meet them. The rules have tests in C++."""

import copy
import json
import re

import large_models
import pytest
import torch
import torch_cleave
import torchscript
from torch import nn
from torch_cleave import sim

KIB = 1024


@pytest.fixture(autouse=True)
def clean_fourth_device():
    yield
    sim.set_memory(3, None)


def capped(*sizes):
    for index, size in enumerate(sizes):
        sim.set_memory(index, size)
    return [f"sim:{index}={size}" for index, size in enumerate(sizes)]


def beside_weights(model, example, share):
    """A device with room for the weights and a share of the activations."""
    whole = torch_cleave.plan(model, example, devices=["sim:0"]).devices[0]
    return whole["weight_bytes"] + int(share * (whole["peak_bytes"] - whole["weight_bytes"]))


def in_form(model, example, form):
    if form == "export":
        return model
    if form == "script":
        return torchscript.script(model)
    traced = torchscript.trace(model, example)
    return torchscript.freeze(traced) if form == "frozen" else traced


def cuts_of(split):
    return torch_cleave.plan_of(split).cuts


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


class Tied(nn.Module):
    """Its table takes 500 KiB."""

    def __init__(self):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(4000, 32), nn.Linear(32, 32), nn.Linear(32, 4000, bias=False)
        self.head.weight = self.table.weight
        self.eval()

    def forward(self, tokens):
        return self.head(self.mix(self.table(tokens)).tanh())

    @torch.jit.export
    def embed(self, tokens):
        return self.table(tokens)


TOKENS = (torch.tensor([[0, 3999, 1333], [1334, 2666, 7]]),)


def recommender_inputs(batch):
    ids = torch.randint(30, (3, batch, 4))
    ids[0] = torch.randint(3000, (batch, 4))
    return torch.randn(batch, 13), ids


@pytest.mark.parametrize(("form", "mode"), [("script", "sum"), ("trace", "mean"), ("frozen", "max"), ("export", "sum")])
def test_a_table_of_three_devices_size_gives_the_same_bags(form, mode):
    model, example = large_models.Recommender(3000, mode=mode), recommender_inputs(8)
    split = torch_cleave.split(in_form(model, example, form), example, devices=capped(*[64_000] * 4))
    assert [each["pieces"] for each in cuts_of(split)["shards"]] == [4]
    for inputs in (example, recommender_inputs(3)):
        assert torch.equal(split(*inputs)[1], model(*inputs)[1])
        assert_close(split(*inputs)[0], model(*inputs)[0])


def test_a_table_in_a_file_is_cut_by_rows_and_saved_as_plain_torchscript(tmp_path):
    model, example = large_models.Recommender(3000), recommender_inputs(8)
    torchscript.save(torchscript.trace(model, example), tmp_path / "model.pt")
    plan = torch_cleave.plan(tmp_path / "model.pt", example, devices=[f"cuda:{at}=64000" for at in range(4)])
    assert plan.cuts["shards"][0]["readers"] == [
        {"node": "tables.0/aten::embedding_bag", "rule": "row", "exact": "same bits"}
    ]
    torch_cleave.save(tmp_path / "model.pt", tmp_path / "split.pt", plan)
    assert (tmp_path / "split.pt").stat().st_size < (tmp_path / "model.pt").stat().st_size + 100 * KIB
    stock = torchscript.load(tmp_path / "split.pt", map_location="cpu")
    assert torch.equal(stock(*example)[1], model(*example)[1])
    assert "cleave::" not in str(stock.inlined_graph)


@pytest.mark.parametrize("form", ["script", "trace", "frozen", "export"])
def test_a_tied_table_and_head_share_their_shards(form):
    model = Tied()
    split = torch_cleave.split(in_form(model, TOKENS, form), TOKENS, devices=capped(*[300 * KIB] * 3))
    [sharding] = cuts_of(split)["shards"]
    assert {each["rule"]: each["exact"] for each in sharding["readers"]} == {
        "row": "same bits",
        "output feature": "same sums",
    }
    assert sum(map(sim.allocated_bytes, range(3))) == sum(each.nbytes for each in model.parameters())
    assert_close(split(*TOKENS), model(*TOKENS))
    for index in (-1, 4000):
        with pytest.raises((RuntimeError, IndexError), match="index out of range"):
            split(torch.full((2, 3), index))


def test_the_originals_state_dict_goes_into_a_split_and_comes_out(tmp_path):
    split = torch_cleave.split(torchscript.script(Tied()), TOKENS, devices=capped(*[300 * KIB] * 3))
    torch_cleave.save(split, tmp_path / "split.pt")
    del split
    split, other = torch_cleave.load(tmp_path / "split.pt"), Tied()
    split.load_state_dict(other.state_dict())
    assert_close(split(*TOKENS), other(*TOKENS))
    assert torch.equal(split.embed(*TOKENS), other.embed(*TOKENS))
    state = split.state_dict()
    assert list(state) == list(other.state_dict())
    assert all(torch.equal(state[key].cpu(), value) for key, value in other.state_dict().items())
    with pytest.raises(RuntimeError, match=r"size mismatch for table\.weight"):
        split.load_state_dict({**state, "table.weight": torch.zeros(4001, 32)})


def test_a_write_that_would_miss_the_shards_raises_and_a_copy_is_like_the_split():
    model = Tied()
    split = copy.deepcopy(torch_cleave.split(model, TOKENS, devices=[f"sim:{at}=300KiB" for at in range(3)]))
    with pytest.raises(torch_cleave.Error, match="is in shards"):
        split.table.weight.mul_(2)
    with pytest.raises(RuntimeError, match="Inplace update"):
        split.state_dict()["head.weight"].mul_(2)
    assert_close({key: value.cpu() for key, value in split.state_dict().items()}, dict(model.state_dict()))
    assert set(split.load_state_dict({}, strict=False).missing_keys) == set(model.state_dict())
    assert_close(split(*TOKENS), model(*TOKENS))


class Checks(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 512), nn.Linear(512, 8)

    def forward(self, x, mask: torch.Tensor | None, parts: int):
        wide = self.up(x)
        if mask is not None:
            assert mask.size(0) == wide.size(0)
        scale = wide.size(1) // parts if parts > 0 else 1
        return self.down(wide.tanh() / scale)


def test_a_run_has_branches_on_its_arguments_and_sizes():
    model, x = Checks(), torch.randn(600, 8)
    split = torch_cleave.split(torchscript.script(model), (x, x, 4), devices=capped(600 * KIB))
    assert cuts_of(split)["chunks"]
    for arguments in ((x, x, 4), (x, None, 4), (x, x, 0)):
        assert_close(split(*arguments), model(*arguments))
    with pytest.raises(torch.jit.Error, match="AssertionError"):
        split(x, x[1:], 4)


class Resamples(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options, self.first, self.last = options, nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 1, 3, padding=1)

    def forward(self, x):
        skip = self.first(x)
        coarse = nn.functional.max_pool2d(skip, 2).tanh()
        return self.last(skip + nn.functional.interpolate(coarse, size=skip.shape[2:], **self.options))


@pytest.mark.parametrize("options", [{}, {"mode": "bilinear", "align_corners": True}])
def test_an_upsampling_to_a_size_stays_in_tiles_for_an_odd_height(options):
    model, example = Resamples(**options), torch.randn(1, 1, 256, 32)
    traced = torchscript.trace(model, example)
    split = torch_cleave.split(traced, example, devices=capped(beside_weights(traced, example, 0.3)))
    for x in (example, example[:, :, :255], example[:, :, :201, :31]):
        assert_close(split(x), model(x))


def test_an_index_out_of_range_raises_in_a_row_that_no_window_covers():
    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.patches = nn.Embedding(10, 64), nn.Conv1d(64, 2, 2, stride=4)

        def forward(self, tokens):
            return self.patches(self.table(tokens).transpose(1, 2))

    tokens = torch.randint(10, (1, 1001))
    split = torch_cleave.split(torchscript.trace(Patches(), tokens), tokens, devices=capped(150 * KIB))
    length = cuts_of(split)["chunks"][0]["length"]
    for place in (4 * length - 1, 1000):
        with pytest.raises((RuntimeError, IndexError), match="index out of range"):
            split(tokens.index_fill(1, torch.tensor(place), 10))


def test_a_fast_path_on_nested_tensors_stays_whole():
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 512, batch_first=True), 1)

        def forward(self, x, padding):
            return self.encoder(x, src_key_padding_mask=padding)

    example = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    traced = torchscript.trace(Padded().eval(), example, check_trace=False)
    assert not torch_cleave.plan(traced, example, devices=["sim:0=100KiB", "cpu"]).cuts


def test_a_frozen_layer_whose_untaken_branch_raises_is_planned():
    model, example = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(3, 5, 32)
    split = torch_cleave.split(torchscript.freeze(torchscript.script(model)), example, devices=["sim:0"])
    assert_close(split(example), model(example))


def test_gradients_reach_the_shards_and_pass_through_chunks():
    model, example = large_models.UNet(4, 1), torch.randn(1, 3, 64, 16)
    chunked = torch_cleave.split(model, example, devices=[f"sim:0={beside_weights(model, example, 0.4)}"])
    tied = Tied()
    sharded = torch_cleave.split(torchscript.script(tied), TOKENS, devices=[f"sim:{at}=300KiB" for at in range(1, 4)])
    with torch.enable_grad():
        example.requires_grad_()
        slopes = [torch.autograd.grad(each(example).square().sum(), example) for each in (chunked, model)]
        for each in (sharded, tied):
            each(*TOKENS).square().mean().backward()
    assert cuts_of(chunked)["chunks"]
    assert_close(*slopes)
    shards = [each.grad.cpu() for name, each in sharded.named_parameters() if "shard" in name]
    assert_close(torch.cat(shards), tied.table.weight.grad)


def test_it_takes_the_fewest_shards_and_none_where_the_model_fits():
    model, example = nn.Linear(256, 1024, bias=False), torch.randn(1, 256)  # 1 MiB, and 5 KiB of activations.
    pieces = []
    for size in (1100, 600, 400, 300):
        plan = torch_cleave.plan(model, example, devices=[f"sim:{at}={size}KiB" for at in range(4)])
        pieces.append([each["pieces"] for each in plan.cuts.get("shards", [])])
    assert pieces == [[], [2], [3], [4]]


def test_it_takes_the_fewest_chunks():
    model, example = (
        torchscript.script(nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8))),
        torch.randn(600, 8),
    )
    plan = torch_cleave.plan(model, example, devices=["sim:0=600KiB"])
    edited = json.loads(plan.to_json())
    [run] = edited["cuts"]["chunks"]
    run["length"] = -(-600 // (run["pieces"] - 1))
    with pytest.raises(torch_cleave.Error, match="the edited plan cannot run"):
        torch_cleave.revise(model, torch_cleave.Plan.from_json(json.dumps(edited)))
    run["length"] = 7
    split = torch_cleave.apply(model, torch_cleave.Plan.from_json(json.dumps(edited)))
    assert_close(split(example), model(example))


@pytest.mark.parametrize(
    ("form", "fused", "share"), [("trace", False, 0.2), ("script", False, 0.2), ("export", True, 0.45)]
)
def test_a_transformer_runs_in_a_part_of_its_activations(form, fused, share):
    model, example = large_models.transformer(32, 4, 2, fused, causal=True), (torch.randn(2, 256, 32),)
    formed = in_form(model, example, form)
    split = torch_cleave.split(formed, example, devices=capped(beside_weights(formed, example, share)))
    for x in (example[0], torch.randn(2, 201, 32), torch.randn(1, 2, 32)):
        assert_close(split(x), model(x))


@pytest.mark.parametrize("form", ["trace", "export"])
def test_a_unet_runs_in_a_fifth_of_its_activations_and_keeps_its_layout(form):
    model, example = large_models.UNet(8, 2), (torch.randn(1, 3, 384, 32),)
    formed = in_form(model, example, form)
    split = torch_cleave.split(formed, example, devices=capped(beside_weights(formed, example, 0.2)))
    assert {each["rule"] for each in cuts_of(split)["chunks"]} == {"tile"}
    for x in (example[0], torch.randn(1, 3, 308, 20).to(memory_format=torch.channels_last), torch.randn(1, 3, 8, 8)):
        assert_close(split(x), model(x))
        assert split(x).stride() == model(x).stride()


def test_a_scripted_network_with_norms_is_cut_and_still_trains():
    def make():
        torch.manual_seed(1)
        return nn.Sequential(large_models.two_convolutions(3, 16), nn.MaxPool2d(4), nn.Conv2d(16, 2, 1)).eval()

    model, example = make(), torch.randn(1, 3, 128, 32)
    scripted = torchscript.script(make())
    split = torch_cleave.split(scripted, example, devices=capped(beside_weights(scripted, example, 0.3)))
    assert_close(split(example), model(example))
    sim.set_memory(0, None)
    assert_close(split.train()(example), model.train()(example))
    assert_close({key: value.cpu() for key, value in split.state_dict().items()}, dict(model.state_dict()))


def test_a_scripted_convolution_is_sharded_with_its_optional_bias():
    model, example = torchscript.script(nn.Conv2d(64, 64, 3)), torch.randn(1, 64, 5, 5)  # 144 KiB.
    split = torch_cleave.split(model, example, devices=capped(100 * KIB, 100 * KIB))
    assert cuts_of(split)["shards"][0]["readers"][0]["rule"] == "output feature"
    assert_close(split(example), model(example))


def test_attention_is_sharded_by_head_over_several_devices():
    class Attend(nn.Module):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(x.sin(), x.cos(), x)

    example = torch.randn(1, 8, 64, 32)  # 64 KiB.
    split = torch_cleave.split(Attend(), example, devices=capped(100 * KIB, 100 * KIB))
    assert "shards, by head" in torch_cleave.plan_of(split).explain()
    assert_close(split(example), Attend()(example))


class Tagger(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, **options)

    def forward(self, x):
        return self.lstm(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tagger(num_layers=2, bidirectional=True, batch_first=True),
        lambda: Tagger(num_layers=4, bias=False),
        lambda: nn.TransformerEncoderLayer(32, 4, 512, batch_first=True, activation="gelu"),
        lambda: nn.TransformerEncoderLayer(32, 4, 512, batch_first=True, norm_first=True),
    ],
)
def test_an_operator_that_is_a_whole_layer_is_decomposed(make):
    model, example = make().eval(), torch.randn(3, 5, 32)
    traced = torchscript.trace(model, example)
    split = torch_cleave.split(traced, example, devices=[*capped(100 * KIB), "cpu"], overflow="stream")
    assert cuts_of(split)["decomposed"]
    for x in (example, torch.randn(2, 4, 32)):
        assert_close(split(x), model(x))


def test_only_any_splits_a_sum():
    model, example = nn.Linear(60_000, 1), torch.randn(1, 60_000)
    devices = [f"sim:{at}=400KiB" for at in range(3)]
    with pytest.raises(torch_cleave.Error, match="would split a sum, which takes shard set to any"):
        torch_cleave.plan(
            nn.Sequential(nn.Linear(1, 1), nn.AdaptiveAvgPool1d(60_000), model), example[:, :1], devices=devices
        )
    split = torch_cleave.split(model, example, devices=devices, shard="any")
    assert cuts_of(split)["shards"][0]["readers"][0]["exact"] == "split sums"
    assert_close(split(example), model(example))


def test_any_shares_out_an_operator_that_takes_most_of_the_time():
    model, example = nn.Linear(2048, 4096), torch.randn(512, 2048)
    plans = [
        torch_cleave.plan(
            model,
            example,
            devices=[{"device": f"sim:{at}", "flops": 1e11} for at in range(2)],
            objective="throughput",
            shard=mode,
        )
        for mode in ("auto", "any")
    ]
    assert not plans[0].cuts
    assert plans[1].objective["value"] < 0.6 * plans[0].objective["value"]


def test_an_operator_is_cut_where_it_would_fall_to_the_host():
    model, example = nn.Sequential(nn.Linear(256, 4096), nn.Tanh(), nn.Linear(4096, 16)), torch.randn(2048, 256)
    plans = [torch_cleave.plan(model, example, devices=["sim:0=24MiB", "cpu"], shard=mode) for mode in ("off", "auto")]
    assert [plan.modules["1"] for plan in plans] == ["cpu", "sim:0"]


def test_an_error_names_the_rule_that_is_missing():
    class Sorts(nn.Module):
        def forward(self, x):
            return x.sort(1)[0]

    class Measures(Tied):
        def forward(self, tokens):
            return self.table(tokens) / self.table.weight.sum()

    with pytest.raises(torch_cleave.Error, match="no rule cuts aten::sort into shards or chunks"):
        torch_cleave.plan(Sorts(), torch.randn(100, 100), devices=["sim:0=50KiB"])
    with pytest.raises(torch_cleave.Error, match="weight cannot be sharded: no rule cuts it for aten::sum"):
        torch_cleave.plan(Measures(), TOKENS, devices=[f"sim:{at}=300KiB" for at in range(3)])
    with pytest.raises(torch_cleave.Error, match="one node does not fit") as refusal:
        torch_cleave.plan(Tied(), TOKENS, devices=[f"sim:{at}=300KiB" for at in range(3)], shard="off")
    assert "shard" not in str(refusal.value)


def test_pins_and_support_hold_for_the_pieces():
    model = torchscript.script(Tied())
    devices = [{"device": f"sim:{at}", "memory": 300 * KIB} for at in range(3)]
    devices[0]["unsupported_ops"] = ["where", "cat"]
    plan = torch_cleave.plan(model, TOKENS, devices=devices, pin={"mix": "sim:0"})
    on_first = [node for stage in plan.stages if stage["device"] == "sim:0" for node in stage["nodes"]]
    assert "mix/aten::linear" in on_first
    assert not [node for node in on_first if re.search("aten::(where|cat)", node)]
    assert_close(torch_cleave.apply(model, plan)(*TOKENS), model(*TOKENS))
    pinned = torch_cleave.plan(model, TOKENS, devices=devices, pin={"head/aten::linear": "sim:1"})
    assert {
        stage["device"] for stage in pinned.stages if any("head/aten::linear@" in node for node in stage["nodes"])
    } == {"sim:1"}


def test_shards_stream_from_the_models_file(tmp_path):
    model = nn.Sequential(nn.Embedding(200_000, 64), nn.Linear(64, 8)).eval()  # 49 MiB.
    tokens = torch.tensor([0, 199_999, 70_000])
    torchscript.save(torchscript.script(model), tmp_path / "model.pt")
    devices = [*capped(8 * KIB * KIB), "cpu=24MiB"]
    plan = torch_cleave.plan(tmp_path / "model.pt", tokens, devices=devices, overflow="stream")
    assert any(home == "disk" and weight.startswith("0.weight[") for weight, home in plan.homes.items())
    assert_close(torch_cleave.apply(tmp_path / "model.pt", plan)(tokens), model(tokens))
    torch_cleave.save(tmp_path / "model.pt", tmp_path / "split.pt", plan)
    assert_close(torch_cleave.load(tmp_path / "split.pt")(tokens), model(tokens))


def test_cuts_go_with_fusion_a_profile_and_a_pipeline():
    model, example = large_models.transformer(32, 4, 1), (torch.randn(2, 128, 32),)
    traced = torchscript.trace(model, example)
    profile = torch_cleave.profile(traced, example, devices=["sim:0"])
    devices = capped(beside_weights(traced, example, 0.3))
    split = torch_cleave.split(traced, example, devices=devices, profile=profile, fuse=True)
    assert cuts_of(split)["chunks"]
    with torch_cleave.Pipeline(split) as pipeline:
        assert_close(pipeline.submit(*example).result(), model(*example))


def test_the_pass_runs_chunks():
    eager, example = large_models.UNet(4, 1), torch.randn(1, 3, 256, 16)
    model = torchscript.trace(eager, example, check_trace=False)
    size = beside_weights(model, example, 0.3)
    with torch_cleave.enabled(devices=capped(size), strict=True):
        for _ in range(3):
            assert_close(model(example), eager(example))
    assert 0 < sim.peak_bytes(0) <= size


def test_the_views_show_the_cuts():
    plan = torch_cleave.plan(Tied(), TOKENS, devices=[f"sim:{at}=300KiB" for at in range(3)])
    sentence = f"is in {plan.cuts['shards'][0]['pieces']} shards, by row (same bits) and by output feature (same sums)"
    for text in (str(plan), plan.explain("head"), plan.explain("head/aten::linear"), plan.to_html()):
        assert sentence in " ".join(text.split())
    assert sentence not in " ".join(plan.explain("mix").split())
    with pytest.raises(torch_cleave.Error, match="plan with shard set to off"):
        torch_cleave.to_accelerate(Tied(), plan)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda run: run["nodes"][0].update(dims="..,x.,x->.x"), "no rule cuts it by these dims"),
        (lambda run: run["nodes"][0].update(dims="x"), "misspelled"),
        (lambda run: run["nodes"][0].update(node="0/aten::linaer"), "the nearest are: 0/aten::linear"),
        (lambda run: run["nodes"].pop(1), "needs all of its own run's results"),
        (lambda run: run["nodes"].reverse(), "out of order"),
    ],
)
def test_a_run_that_was_edited_wrongly_is_refused(edit, message):
    model, example = (
        torchscript.script(nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8))),
        torch.randn(600, 8),
    )
    plan = json.loads(torch_cleave.plan(model, example, devices=["sim:0=600KiB"]).to_json())
    edit(plan["cuts"]["chunks"][0])
    with pytest.raises(torch_cleave.Error, match=message):
        torch_cleave.apply(model, torch_cleave.Plan.from_json(json.dumps(plan)))
