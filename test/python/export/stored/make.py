"""Writes torch-MAJOR.MINOR.pt2 beside this file, with the torch that runs it."""

from pathlib import Path

import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop


class Sample(nn.Module):
    """It has one of most things that an archive can hold. Its weights are the same with every torch."""

    def __init__(self):
        super().__init__()
        self.table, self.head, self.layer = nn.Embedding(6, 4), nn.Linear(4, 6), nn.Linear(4, 4)
        self.head.weight = self.table.weight
        self.register_buffer("calls", torch.zeros(1))
        self.scale = torch.tensor([1.0, 2, 3, 4])
        for parameter in self.parameters():
            parameter.data = torch.arange(parameter.numel()).sin().view_as(parameter)

    def forward(self, ids, extra):
        x = self.table(ids) * self.scale + extra["shift"].view(-1, 2).sum(1, keepdim=True) * extra["times"]
        with torch.no_grad():
            self.calls.add_(1)
        x = torch.cond(x.sum() > 0, lambda y: self.layer(y), torch.cos, (x,))
        last, rows = scan(lambda h, row: (h + row, h * row), torch.zeros(4), x)
        rows = while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y.sin()), (torch.tensor(0), rows))[1]
        with torch.autocast("cpu", dtype=torch.bfloat16):
            scores = self.head(rows)
        return {"scores": scores.float().masked_fill(scores > 1, -torch.inf), "rest": (last[last > 0], self.calls + 0)}


def example(rows):
    return torch.arange(rows), {"shift": torch.linspace(0, 1, 2 * rows), "times": 3}


if __name__ == "__main__":
    rows = torch.export.Dim("rows", max=6)
    shapes = [{0: rows}, {"shift": {0: 2 * rows}, "times": None}]
    program = torch.export.export(Sample().eval(), example(3), dynamic_shapes=shapes)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            for key in ("stack_trace", "from_node", "source_fn_stack"):  # They name this machine's files.
                node.meta.pop(key, None)
    version = ".".join(torch.__version__.split(".")[:2])
    torch.export.save(program, Path(__file__).with_name(f"torch-{version}.pt2"))
