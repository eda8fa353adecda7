import html
import json
from collections.abc import Mapping
from typing import Any

from torch_cleave._ops import call


class Plan:
    """Where each node of a model runs, and what that costs. `print(plan)` shows a table, and Jupyter a page.

    Its attributes are copies of the JSON's keys. To change a plan, use `moved`, or edit its JSON and read that back.
    """

    __module__ = "torch_cleave"

    _text: str
    _dynamic_shapes: object = None  # Those that an nn.Module was exported with, to export it in the same way again.

    def __init__(self, *_: object) -> None:
        raise TypeError("a Plan is not made directly\n  use torch_cleave.plan, or Plan.from_json")

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        """Reads what `to_json` or `cleave plan -o` wrote."""
        plan = cls.__new__(cls)
        plan._text = call("_check_plan", text)
        return plan

    def to_json(self) -> str:
        """The plan as text that can be kept, and applied on another machine."""
        return self._text

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        return str(call("_to_html", self._text))

    def to_dot(self) -> str:
        """The graph of stages, for Graphviz."""
        return str(call("_to_dot", self._text))

    def to_trace(self) -> str:
        """The predicted schedule, for Perfetto."""
        return str(call("_to_trace", self._text))

    def explain(self, *names: str) -> str:
        """Why these modules, nodes or operators are where they are. Without any: all, the fallbacks and the advice."""
        return str(call("_explain", self._text, list(names))).rstrip()

    def diff(self, later: "Plan") -> str:
        """The figures of both plans, and the modules that have moved."""
        return str(call("_diff", self._text, later._text)).rstrip()

    def moved(self, modules: Mapping[str, str] | None = None, *, homes: Mapping[str, str] | None = None) -> "Plan":
        """The plan with these entries in its `modules` and `homes`. Its figures are stale until it is revised.

        An entry of `homes` for a module replaces those of the weights in it.
        """
        homes = dict(homes or {})
        inside = tuple(path + mark if path else "" for path in homes for mark in ".[")
        kept = {weight: home for weight, home in self.homes.items() if not weight.startswith(inside)}
        edits = {"modules": self.modules | dict(modules or {}), "homes": kept | homes}
        return self._edited(json.dumps(json.loads(self._text) | edits))

    def _edited(self, text: str) -> "Plan":
        plan = Plan.from_json(text)
        plan._dynamic_shapes = self._dynamic_shapes
        return plan

    @property
    def modules(self) -> dict[str, str]:
        """The device of each module that is on one, and of the nodes outside those."""
        return dict(json.loads(self._text)["modules"])

    @property
    def homes(self) -> dict[str, str]:
        """For each weight that is kept apart from its operators: the name of its device, or "disk"."""
        return dict(json.loads(self._text).get("homes", {}))

    @property
    def cuts(self) -> dict[str, list[Any]]:
        """The nodes that are `decomposed`, the weights in `shards` and the runs in `chunks`. Empty without cuts."""
        return dict(json.loads(self._text).get("cuts", {}))

    @property
    def objective(self) -> dict[str, Any]:
        """Its `name`, this plan's `value` in seconds, and a `lower_bound` on the best possible value."""
        return dict(json.loads(self._text)["objective"])

    @property
    def devices(self) -> list[dict[str, Any]]:
        """For each device: its `name`, `memory`, `weight_bytes`, `workspace_bytes`, `peak_bytes` and more."""
        return list(json.loads(self._text)["devices"])

    @property
    def limits(self) -> dict[str, int]:
        """For a dispatched model: the `max_batch` and `max_length` that it holds, and the `max_piece` of a prompt."""
        return dict(json.loads(self._text).get("limits", {}))

    @property
    def stages(self) -> list[dict[str, Any]]:
        """For each stage: its `name`, `device`, `nodes` and more."""
        return list(json.loads(self._text)["stages"])

    @property
    def transfers(self) -> list[dict[str, Any]]:
        """For each transfer: its `value`, `from`, `to` and `bytes`."""
        return list(json.loads(self._text)["transfers"])

    @property
    def reasons(self) -> dict[str, str]:
        """For each node, why it is where it is."""
        return {node: reason["why"] for reason in json.loads(self._text)["reasons"] for node in reason["nodes"]}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return str(call("_show_plan", self._text)).rstrip()

    def _repr_html_(self) -> str:
        page = html.escape(self.to_html())
        return (
            f'<iframe title="Cleave plan" sandbox="allow-scripts" srcdoc="{page}" width="100%" height="720"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<torch_cleave.Plan of {len(self.stages)} stages on {len(self.devices)} devices>"
