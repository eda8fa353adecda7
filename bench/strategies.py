"""Compare Cleave's strategies with torch.fx's accelerator partitioner, under torch.fx's own cost model.

usage: ./dev exec python bench/strategies.py [RANDOM_GRAPHS]

Both sides' partitions are sized and scored by torch.fx's functions. Exits with 1 if one of Cleave's is worse.
"""

import contextlib
import json
import operator
import random
import subprocess
import sys
import time
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import torch
import torchvision
from torch import fx, nn
from torch.fx.experimental import accelerator_partitioner as theirs
from torch.fx.experimental import partitioner_utils as utils
from torch.fx.passes.graph_manipulation import get_size_of_all_nodes

RATE = 1e9
DENSE = ("size_based", "cost_aware", "kl_based")


@dataclass
class Case:
    module: fx.GraphModule
    memories: list[int]
    strategies: tuple[str, ...]

    @property
    def calls(self) -> list[fx.Node]:
        return [node for node in self.module.graph.nodes if node.op.startswith("call_")]

    @property
    def latencies(self) -> dict[fx.Node, utils.NodeLatency]:
        return {node: utils.NodeLatency(sizes(node)[1] / 2e10, sizes(node)[0] / 5e9) for node in self.calls}


def sizes(node: Any) -> tuple[int, int]:
    """The bytes of a node's output, and those with its weights."""
    return node.size_bytes.output_size, node.size_bytes.total_size


def make_case(module: fx.GraphModule, example: list[torch.Tensor], shares: list[float], names: tuple[str, ...]) -> Case:
    with torch.no_grad():
        get_size_of_all_nodes(module, example)
    total = sum(sizes(node)[1] for node in module.graph.nodes if node.op != "output")
    return Case(module, [int(total * share) for share in shares], names)


def cost(case: Case, partitions: list[utils.Partition]) -> float | None:
    """None for partitions that miss a node, form a cycle or overfill a device."""
    theirs.reorganize_partitions(partitions)
    on_device: dict[int, set[fx.Node]] = defaultdict(set)
    for partition in partitions:
        for device in partition.logical_device_ids:
            on_device[device] |= partition.nodes
    try:
        list(TopologicalSorter({partition: partition.parents for partition in partitions}).static_order())
    except CycleError:
        return None
    if not set(case.calls) <= set().union(*on_device.values()) or any(
        sum(utils.get_extra_size_of(node, nodes) for node in nodes) > case.memories[device]
        for device, nodes in on_device.items()
    ):
        return None
    each = utils.get_partition_to_latency_mapping(partitions, case.latencies)
    return utils.get_latency_of_partitioned_graph(partitions, each, RATE)


def by_fx(case: Case, strategy: str) -> tuple[float | None, float]:
    """The cost, and the seconds that it took to choose the partitions."""
    partitioner = theirs.Partitioner()
    config = utils.PartitionerConfig(
        [utils.Device(f"d{at}", memory, at) for at, memory in enumerate(case.memories)],
        utils.PartitionMode[strategy],
        RATE,
        case.latencies,
    )

    def stop() -> fx.GraphModule:
        raise StopIteration

    partitioner.do_partition = stop  # type: ignore[method-assign]
    start = time.perf_counter()
    try:
        with contextlib.suppress(StopIteration):
            partitioner.partition_graph(case.module, case.module, config)
    except (RuntimeError, AssertionError, RecursionError):
        return None, 0.0
    seconds = time.perf_counter() - start
    return cost(case, [partition for partition in partitioner.partitions if partition.nodes]), seconds


def by_cleave(case: Case) -> dict[str, tuple[float | None, float]]:
    nodes = [node for node in case.module.graph.nodes if node.op != "output"]
    latencies, calls = case.latencies, case.calls

    def describe(node: fx.Node) -> dict[str, object]:
        output, total = sizes(node)
        if node not in latencies:
            return {"output": output}
        is_table = node.op == "call_module" and isinstance(case.module.get_submodule(str(node.target)), nn.EmbeddingBag)
        return {
            "op": "aten::embedding_bag" if is_table else "op",
            "output": output,
            "weights": total - output,
            "time": max(latencies[node]),
            "reads": [nodes.index(read) for read in node.all_input_nodes],
        }

    job = {"devices": case.memories, "rate": RATE, "strategies": [*case.strategies, "auto"]}
    text = json.dumps({**job, "nodes": [describe(node) for node in nodes]})
    done = subprocess.run(["strategy_bench"], input=text, capture_output=True, text=True, check=True)
    results: dict[str, tuple[float | None, float]] = {}
    for strategy, result in json.loads(done.stdout).items():
        partitions: list[utils.Partition] = []
        for described in result.get("partitions", []):
            partitions.append(partition := utils.Partition(len(partitions)))
            partition.logical_device_ids = described["devices"]
            for task in described["tasks"]:
                partition.add_node(calls[task - 1])
            assert partition.used_mem_bytes == described["size"], "the two sides size a partition differently"
        value = cost(case, partitions)
        assert "refusal" in result or value is not None, f"torch.fx finds the partitions of {strategy} invalid"
        results[strategy] = value, result.get("seconds", 0.0)
    return results


def random_case(seed: int) -> Case:
    """Linear layers and additions, each on one of the last four values. Every third has embedding tables too."""
    rng = random.Random(seed)
    root, graph = nn.Module(), fx.Graph()
    tables = rng.randint(3, 6) if seed % 3 == 0 else 0
    inputs = [graph.placeholder(f"x{at}") for at in range(1 + tables)]
    widths: dict[fx.Node, int] = {}

    def call(module: nn.Module, source: fx.Node, width: int) -> fx.Node:
        root.add_module(name := f"m{len(widths)}", module)
        widths[node := graph.call_module(name, (source,))] = width
        return node

    def join(nodes: list[fx.Node]) -> None:
        widths[graph.call_function(torch.cat, (nodes, 1))] = sum(widths[node] for node in nodes)

    def add_layers(count: int) -> None:
        for _ in range(count):
            source, other = (rng.choice(list(widths)[-4:]) for _ in range(2))
            if source is not other and widths[source] == widths[other]:
                widths[graph.call_function(operator.add, (source, other))] = widths[source]
            else:
                call(nn.Linear(widths[source], width := rng.choice((16, 32, 64))), source, width)

    call(nn.Linear(16, 16), inputs[0], 16)
    add_layers(rng.randint(2, 7))
    if tables:
        last = list(widths)[-1]
        join([last, *(call(nn.EmbeddingBag(rng.randint(2000, 6000), 16), source, 16) for source in inputs[1:])])
    add_layers(rng.randint(3, 9))
    join([node for node in widths if not node.users])
    graph.output(list(widths)[-1])
    example = [torch.ones(8, 16), *(torch.zeros(8, 2, dtype=torch.long) for _ in range(tables))]
    count = rng.randint(2, 4)
    shares = [rng.uniform(1.3, 1.9) / count for _ in range(count)]
    names = ("sparse_nn", *DENSE) if tables else DENSE
    return make_case(fx.GraphModule(root, graph), example, shares[:1] * count if tables else shares, names)


def verdict(ours: float | None, other: float | None) -> str:
    if other is None:
        return "torch.fx has no valid plan"
    if ours is None or ours > other * (1 + 1e-9):
        return "worse"
    return "better" if ours < other * (1 - 1e-9) else "equal"


def compare(case: Case, show: bool) -> list[tuple[str, str]]:
    ours = by_cleave(case)
    others = {strategy: by_fx(case, strategy) for strategy in case.strategies}
    # sparse_nn's copies use more devices than one request runs on, but it is scored like the others.
    values = [value for value, _ in [*others.values(), *map(ours.__getitem__, case.strategies)] if value is not None]
    others["auto"] = min(values, default=None), 0.0
    for strategy, (other, seconds) in others.items() if show else ():
        value, own_seconds = ours[strategy]
        costs = " | ".join("none" if each is None else f"{each * 1e3:.3f}" for each in (value, other))
        times = f"{own_seconds * 1e3:.2f} | " + (
            f"{seconds * 1e3:,.0f} | {seconds / own_seconds:,.0f}" if seconds else "|"
        )
        print(f"| {strategy} | {costs} | {times} |", flush=True)
    return [(strategy, verdict(ours[strategy][0], other)) for strategy, (other, _) in others.items()]


def main() -> int:
    warnings.simplefilter("ignore")
    print("| resnet18 | cost, ms | torch.fx's | time, ms | torch.fx's | ratio |\n" + "| --- " * 6 + "|")
    resnet = fx.symbolic_trace(torchvision.models.resnet18().eval())
    verdicts = Counter(compare(make_case(resnet, [torch.ones(1, 3, 224, 224)], [0.4] * 4, DENSE), show=True))
    for seed in range(int(sys.argv[1]) if len(sys.argv) > 1 else 300):
        found = compare(random_case(seed), show=False)
        verdicts.update(found)
        for strategy in (strategy for strategy, result in found if result == "worse"):
            print(f"seed {seed}: {strategy} is worse", flush=True)
    for (strategy, result), count in sorted(verdicts.items()):
        print(f"{strategy}: {result} in {count}")
    return 1 if any(result == "worse" for _, result in verdicts) else 0


if __name__ == "__main__":
    sys.exit(main())
