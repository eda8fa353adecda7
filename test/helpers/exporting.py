"""Shorthands for the tests of exported programs."""

import json
import random
import zipfile

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only


class Lambda(nn.Module):
    """A module around `function(self, ...)`, with these submodules, parameters and buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if isinstance(member, torch.Tensor) and not isinstance(member, nn.Parameter):
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def export(model, *args, dynamic=(), **kwargs):
    """`dynamic` has a dict of dynamic dimensions, or None, for each of the first arguments."""
    shapes = torch.export.ShapesCollection()
    for tensor, dims in zip(args, dynamic, strict=False):
        if dims:
            shapes[tensor] = dims
    with torch.enable_grad():
        return torch.export.export(model, args, kwargs, dynamic_shapes=shapes if dynamic else None)


def random_devices(seed):
    """Three devices that each support a random part of the nodes, and the host, so that any placement may come out."""

    def supports(index):
        return lambda node: random.Random(f"{seed} {node.name}").randrange(4) == index

    return [*({"device": f"sim:{index}", "supports": supports(index)} for index in range(3)), "cpu"]


def cloned(tree):
    return tree_map_only(torch.Tensor, torch.clone, tree)


def assert_same_call(actual, expected, *args):
    """Calls both on their own copies of the arguments, and compares the results and the arguments afterwards."""
    own, other = cloned(args), cloned(args)
    assert_close((actual(*own), own), (expected(*other), other), rtol=0, atol=0, equal_nan=True)


def rewrite_archive(source, target, record, edit):
    """Copies a .pt2 file, with `edit` applied to the bytes of one record. A result of None removes the record."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            content = edit(old.read(name)) if name.endswith(record) else old.read(name)
            if content is not None:
                new.writestr(name, content)


def editing_json(edit):
    """An edit for `rewrite_archive`, from a function that changes a parsed document in place."""

    def rewritten(content):
        document = json.loads(content)
        edit(document)
        return json.dumps(document)

    return rewritten
