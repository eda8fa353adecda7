"""Splits a PyTorch model over several devices.

    devices = [{"device": "cuda:0", "memory": "8GiB"}, {"device": "cpu"}]
    split = torch_cleave.split(module, (example,), devices=devices)

No function changes the module, its state, the example or the random generator.
"""

from torch_cleave._api import apply, dispatch, load, plan, plan_of, profile, revise, save, split, to_accelerate
from torch_cleave._config import Device
from torch_cleave._fuse import FusedGroup, fuse, groups_of
from torch_cleave._index import DependencyIndex, Span
from torch_cleave._ops import Error
from torch_cleave._pass import enabled, invalidate
from torch_cleave._pipeline import Pipeline, QueueCounters, StageCounters
from torch_cleave._plan import Plan
from torch_cleave._profile import Profile
from torch_cleave._prune import prune
from torch_cleave._support import NodeInfo, TensorInfo

__all__ = [
    "DependencyIndex",
    "Device",
    "Error",
    "FusedGroup",
    "NodeInfo",
    "Pipeline",
    "Plan",
    "Profile",
    "QueueCounters",
    "Span",
    "StageCounters",
    "TensorInfo",
    "apply",
    "dispatch",
    "enabled",
    "fuse",
    "groups_of",
    "invalidate",
    "load",
    "plan",
    "plan_of",
    "profile",
    "prune",
    "revise",
    "save",
    "split",
    "to_accelerate",
]
