"""What the tests of fused layers share."""

import io

import pytest
import torch
import torch_cleave
import torchscript
from torch.testing import assert_close

needs_layers = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="this processor has no layers"
)


def reloaded(module):
    file = io.BytesIO()
    torchscript.save(module, file)
    return torchscript.load(io.BytesIO(file.getvalue()))


def operators_in_groups(module):
    groups = torch_cleave.groups_of(module)
    return [" ".join(node.split("::")[1].split("#")[0].strip("_") for node in group.nodes) for group in groups]


def operators_run_by(call):
    with torch.profiler.profile() as profile:
        call()
    return {event.name.removeprefix("aten::") for event in profile.events()}


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=1e-5 * float(expected.detach().abs().max()), check_stride=True)
