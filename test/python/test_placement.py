import json

import pytest
import torch
import torch_cleave
import torchscript
from torch import fx, nn
from torch.fx.experimental.accelerator_partitioner import Partitioner
from torch.fx.experimental.partitioner_utils import Device, PartitionerConfig
from torch.fx.passes.graph_manipulation import get_size_of_all_nodes
from torch.testing import assert_close
from torch_cleave import sim

EXAMPLE = (torch.ones(4, 64),)
TWO_SIMS = ["sim:0=40KiB", "sim:1=40KiB"]


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottom, self.top = nn.Linear(4, 8), nn.Linear(40, 1)
        self.tables = nn.ModuleList(nn.EmbeddingBag(500, 8) for _ in range(4))

    def forward(self, dense, ids):
        features = [self.bottom(dense).relu()]
        for at, table in enumerate(self.tables):
            features.append(table(ids[at]))
        return self.top(torch.cat(features, dim=1))


class ThreeAdds(nn.Module):
    def forward(self, a, b):
        return (a + b) + torch.tensor([1.0, 2.0, 3.0, 4.0]) + torch.tensor([5.0, 6.0, 7.0, 8.0])


def layers():
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).eval()


def scripted():
    return torchscript.script(layers())


def layer_devices(plan):
    return [stage["device"] for stage in plan.stages for _ in stage["nodes"]]


def test_size_based_gives_the_partitions_and_sizes_of_torch_fx():
    model, memories = layers(), [20_000, 40_000, 40_000]
    traced = fx.symbolic_trace(model)
    get_size_of_all_nodes(traced, list(EXAMPLE))
    config = PartitionerConfig([Device(f"d{at}", memory, at) for at, memory in enumerate(memories)])
    dag = Partitioner().partition_graph(traced, model, config).dag

    devices = [f"sim:{at}={memory}" for at, memory in enumerate(memories)]
    model = torchscript.trace(model, EXAMPLE)
    plan = torch_cleave.plan(model, EXAMPLE, devices=devices, strategy="size_based", memory_model="additive")
    assert [(stage["logical_device_ids"], stage["size_bytes"]) for stage in plan.stages] == [
        (node.logical_device_ids, node.size_bytes) for node in dag.nodes
    ]
    assert [stage["after"] for stage in plan.stages] == [[], ["stage_0"], ["stage_1"]]
    assert plan.stages[1]["inputs"] == plan.stages[0]["outputs"] == ["0/aten::linear"]
    assert torch_cleave.Plan.from_json(plan.to_json()) == plan


def test_three_adds_take_112_bytes():
    example = (torch.ones(4), torch.ones(4))
    frozen = torchscript.freeze(torchscript.script(ThreeAdds().eval()))
    plan = torch_cleave.plan(frozen, example, devices=["sim:0"], memory_model="additive")
    assert plan.stages[0]["size_bytes"] == plan.devices[0]["peak_bytes"] == 112


def test_sparse_nn_spreads_tables_and_copies_the_dense_part():
    model, example = Recommender().eval(), (torch.randn(3, 4), torch.randint(500, (4, 3, 2)))
    split = torch_cleave.split(torchscript.trace(model, example), example, devices=TWO_SIMS, strategy="sparse_nn")
    assert_close(split(*example), model(*example))
    *tables, dense = torch_cleave.plan_of(split).stages
    assert [stage["logical_device_ids"] for stage in tables] == [[0], [1]]
    assert all(sum("embedding_bag" in node for node in stage["nodes"]) == 2 for stage in tables)
    assert dense["logical_device_ids"] == [0, 1]
    assert "sim:0 +1" in str(torch_cleave.plan_of(split))


def test_sparse_nn_finds_the_tables_of_a_scripted_model():
    model, example = torchscript.script(Recommender().eval()), (torch.randn(3, 4), torch.randint(500, (4, 3, 2)))
    split = torch_cleave.split(model, example, devices=TWO_SIMS, strategy="sparse_nn")
    assert_close(split(*example), model(*example))
    assert sorted(str(table.weight.device) for table in split.tables.children()) == ["sim:0"] * 2 + ["sim:1"] * 2


def test_the_stages_of_a_plan_serve_as_maps():
    model, example = torchscript.script(Recommender().eval()), (torch.randn(3, 4), torch.randint(500, (4, 3, 2)))
    plan = torch_cleave.plan(model, example, devices=TWO_SIMS)
    again = torch_cleave.plan(
        model,
        example,
        devices=TWO_SIMS,
        strategy="aot_based",
        node_to_partition={node: at for at, stage in enumerate(plan.stages) for node in stage["nodes"]},
        partition_to_devices={at: stage["logical_device_ids"] for at, stage in enumerate(plan.stages)},
    )
    assert again.devices == plan.devices
    assert again.objective["value"] == pytest.approx(plan.objective["value"])


def test_aot_based_takes_modules_and_nodes():
    model = scripted()
    maps = {"node_to_partition": {"": 5, "0": 1, "3/aten::linear": 2}, "partition_to_devices": {1: [1], 5: [0], 2: [1]}}
    split = torch_cleave.split(model, EXAMPLE, devices=TWO_SIMS, strategy="aot_based", **maps)
    assert layer_devices(torch_cleave.plan_of(split)) == ["sim:1", "sim:0", "sim:0", "sim:1"]
    assert_close(split(*EXAMPLE), model(*EXAMPLE))
    with pytest.raises(torch_cleave.Error, match="use the strategy aot_based"):
        torch_cleave.plan(model, EXAMPLE, devices=TWO_SIMS, **maps)


def test_a_table_of_times_balances_a_pipeline():
    times = {"": 12.0, "0": 6.0}  # The other three layers share 6 seconds.
    devices = [{"device": f"sim:{at}", "times": times} for at in range(2)]
    links = [{"bandwidth": 1e30, "latency": 0.5}, {"from": "cpu", "bandwidth": 1e30}]
    plan = torch_cleave.plan(scripted(), EXAMPLE, devices=devices, objective="throughput", links=links)
    assert layer_devices(plan) == ["sim:0", "sim:1", "sim:1", "sim:1"]
    assert plan.objective == {"name": "throughput", "value": pytest.approx(6.5), "lower_bound": pytest.approx(6.5)}


def test_a_roofline_takes_the_rates_of_the_device():
    plan = torch_cleave.plan(scripted(), EXAMPLE, devices=[{"device": "cpu", "flops": 1e3}])
    assert plan.objective["value"] == pytest.approx(4 * (2 * 4 * 64 * 64) / 1e3, rel=0.02)


def test_a_profile_is_reused_for_devices_of_its_type(tmp_path):
    model = scripted()
    profile = torch_cleave.profile(model, EXAMPLE, devices=["sim:0"])
    assert list(profile.times) == ["sim:0", "cpu"]
    assert list(profile.times["sim:0"]) == [f"{at}/aten::linear" for at in range(4)]
    assert torch_cleave.Profile.from_json(profile.to_json()) == profile

    edited = json.loads(profile.to_json())
    edited["devices"][0]["times"] = dict.fromkeys(profile.times["sim:0"], 2.0)
    edited["links"] = [{**link, "bandwidth": 1e30, "latency": 1.0} for link in edited["links"]]
    (tmp_path / "profile.json").write_text(json.dumps(edited))
    plan = torch_cleave.plan(model, EXAMPLE, devices=["sim:5"], profile=tmp_path / "profile.json")
    assert plan.objective["value"] == pytest.approx(4 * 2.0 + 2 * 1.0)
    plan = torch_cleave.plan(model, EXAMPLE, devices=["sim:5", "cpu"], profile=tmp_path / "profile.json")
    assert layer_devices(plan) == ["cpu"] * 4

    with pytest.raises(torch_cleave.Error, match=r"made on \(float32\[4, 64\]\)"):
        torch_cleave.plan(model, (torch.ones(9, 64),), devices=["sim:0"], profile=profile)
    with pytest.raises(torch_cleave.Error, match="of another model"):
        torch_cleave.plan(torchscript.script(nn.Linear(64, 2)), EXAMPLE, devices=["sim:0"], profile=profile)


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        x += nn.init.normal_(torch.empty_like(x))
        return x.add_(torch.rand_like(x)) + nn.functional.dropout(x, 0.5, self.training) * self.calls


def test_profiling_leaves_the_state_the_example_and_the_generator():
    model, example, state = torchscript.script(Restless()), torch.ones(3), torch.get_rng_state()
    torch_cleave.profile(model, example, devices=["sim:0", "cpu"], move_random_ops=True)
    assert model.calls == 0
    assert torch.equal(example, torch.ones(3))
    assert torch.equal(torch.get_rng_state(), state)


class Counting(nn.Module):
    def forward(self, x):
        y = x + 1
        y.add_(1)
        y.unsqueeze_(0).squeeze_(0).t_()
        assert y.shape == (3, 2) and bool((y == 3).all())
        return y


def test_profiling_repeats_a_write_only_on_a_copy():
    profile = torch_cleave.profile(torchscript.script(Counting()), torch.ones(2, 3), devices=["sim:0", "cpu"])
    assert all({"aten::add_", "aten::t_"} <= times.keys() for times in profile.times.values())


def test_a_device_that_holds_one_layer_gets_a_time_for_each():
    sim.set_memory(0, 20 << 10)  # A layer's weights take 16.25 KiB.
    profile = torch_cleave.profile(scripted(), EXAMPLE, devices=["sim:0"])
    assert list(profile.times["sim:0"]) == [f"{at}/aten::linear" for at in range(4)]


def test_a_profile_of_other_devices_is_refused():
    model = scripted()
    with pytest.raises(torch_cleave.Error, match="no times for any of sim:0"):
        torch_cleave.plan(
            model, EXAMPLE, devices=["sim:0"], profile=torch_cleave.profile(model, EXAMPLE, devices=["cpu"])
        )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"objective": "speed"}, "latency, throughput"),
        ({"memory_model": "sum"}, "peak, additive"),
        ({"links": [{"bandwidth": 0}]}, "bytes a second"),
        ({"links": [{"from": "gpu", "bandwidth": 1e9}]}, "'gpu', which is not among"),
        ({"devices": [{"device": "cpu", "flops": -1}]}, "flops of cpu"),
        ({"devices": [{"device": "cpu", "times": {"0": -1}}]}, "seconds, zero or more"),
        ({"devices": [{"device": "cpu", "times": {"7": 1}}]}, "'7', which is no module"),
        ({"strategy": "aot_based", "partition_to_devices": {"a": [0]}}, "numbers of partitions"),
        ({"profile": "absent.json"}, "absent.json"),
    ],
)
def test_bad_costs_and_maps_are_named(keys, message):
    with pytest.raises(torch_cleave.Error, match=message):
        torch_cleave.plan(scripted(), EXAMPLE, **{"devices": TWO_SIMS, **keys})
