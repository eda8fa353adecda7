"""Compare Cleave's grouping with torch.fx's CapabilityBasedPartitioner, in group counts and in time.

usage: ./dev exec python bench/grouping.py [ZOO.py]

ZOO.py defines ZOO, a dict of functions that each return a model and its example first.
bench/make_models.py is such a file.
"""

import operator
import random
import runpy
import subprocess
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

UNSUPPORTED, SUPPORTED, EITHER = range(3)
Dag = list[tuple[int, list[int]]]  # For each node, its support and the nodes that it reads.


def random_dag(size: int, share: float, seed: int) -> Dag:
    """Each node reads one or two of the eight before it, and `share` of the nodes are supported."""
    rng = random.Random(seed)
    return [
        (int(rng.random() < share), [rng.randrange(max(0, at - 8), at) for _ in range(rng.randint(1, 2) if at else 0)])
        for at in range(size)
    ]


def by_cleave(dag: Dag) -> tuple[int, float]:
    text = "".join(" ".join(map(str, [support, *reads])) + "\n" for support, reads in dag)
    count, seconds = subprocess.run(
        ["grouping_bench"], input=text, capture_output=True, text=True, check=True
    ).stdout.split()
    return int(count), float(seconds)


def by_fx(module: fx.GraphModule, supported: set[fx.Node]) -> tuple[int, float]:
    support = create_op_support(lambda _, node: node in supported)
    start = time.perf_counter()
    groups = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True).propose_partitions()
    return len(groups), time.perf_counter() - start


def dag_by_fx(dag: Dag) -> tuple[int, float]:
    graph = fx.Graph()
    source = graph.placeholder("x")
    nodes: list[fx.Node] = []
    for _, reads in dag:
        nodes.append(graph.call_function(max, tuple(nodes[read] for read in reads) or (source,)))
    graph.output(tuple(node for node in nodes if not node.users))
    supported = {node for node, (support, _) in zip(nodes, dag, strict=True) if support}
    return by_fx(fx.GraphModule(torch.nn.Module(), graph), supported)


def fx_graph_of(model: torch.nn.Module, example: tuple[Any, ...]) -> fx.GraphModule | None:
    for make in (lambda: fx.symbolic_trace(model), lambda: torch.export.export(model, example).graph_module):
        try:
            return make()
        except Exception:
            continue
    return None


def model_counts(module: fx.GraphModule) -> Iterator[tuple[int, int]]:
    """Both counts, with each of the three most frequent operators unsupported in turn."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call_")]
    place = {node: at for at, node in enumerate(calls)}
    unpacks = {node for node in calls if node.target is operator.getitem}
    kinds = {
        node: type(module.get_submodule(str(node.target))) if node.op == "call_module" else node.target
        for node in calls
        if node not in unpacks
    }
    for kind, _ in Counter(kinds.values()).most_common(3):
        supported = {node for node in kinds if kinds[node] != kind}
        dag = [
            (
                EITHER if node in unpacks else int(node in supported),
                [place[read] for read in node.all_input_nodes if read in place],
            )
            for node in calls
        ]
        yield by_cleave(dag)[0], by_fx(module, supported | unpacks)[0]


def summary(name: str, counts: list[tuple[int, int]]) -> bool:
    more, fewer = sum(ours > theirs for ours, theirs in counts), sum(ours < theirs for ours, theirs in counts)
    print(f"{name}: {len(counts)} cases, more groups than torch.fx in {more}, fewer in {fewer}", flush=True)
    return more == 0


def main() -> int:
    warnings.simplefilter("ignore")
    dag = random_dag(2000, 0.8, seed=0)
    (_, ours), (_, theirs) = by_cleave(dag), dag_by_fx(dag)
    print(f"2,000 nodes: Cleave {ours * 1e6:.0f} us, torch.fx {theirs:.2f} s, ratio {theirs / ours:,.0f}")
    print(f"1,000,000 nodes: Cleave {by_cleave(random_dag(1_000_000, 0.8, seed=0))[1]:.3f} s", flush=True)

    dags = [random_dag(5 + seed % 100, (0.5, 0.8, 0.95)[seed % 3], seed) for seed in range(600)]
    passed = summary("random graphs", [(by_cleave(each)[0], dag_by_fx(each)[0]) for each in dags])
    for name, make in (runpy.run_path(sys.argv[1])["ZOO"] if len(sys.argv) > 1 else {}).items():
        with torch.no_grad():
            model, example = make()[:2]
            module = fx_graph_of(model.eval(), example)
        if module is None:
            print(f"{name}: has no FX graph")
        else:
            passed = summary(name, list(model_counts(module))) and passed
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
