import json
from typing import Any

from torch_cleave._ops import call


class Plan:
    """Where each node of a model runs, and what that costs. `print(plan)` shows it as a table.

    Its attributes are copies of the JSON's keys. To change a plan, edit its JSON and read that back.
    """

    __module__ = "torch_cleave"

    def __init__(self, text: str) -> None:
        self._text: str = call("_check_plan", text)

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        """Reads what `to_json` or `cleave plan -o` wrote."""
        return cls(text)

    def to_json(self) -> str:
        """The plan as text that can be kept, and applied on another machine."""
        return self._text

    @property
    def objective(self) -> dict[str, Any]:
        """Its `name`, this plan's `value` in seconds, and a `lower_bound` on the best possible value."""
        return dict(json.loads(self._text)["objective"])

    @property
    def devices(self) -> list[dict[str, Any]]:
        """For each device: its `name`, `memory`, `weight_bytes`, `workspace_bytes`, `peak_bytes` and more."""
        return list(json.loads(self._text)["devices"])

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

    def __repr__(self) -> str:
        return f"<torch_cleave.Plan of {len(self.stages)} stages on {len(self.devices)} devices>"
