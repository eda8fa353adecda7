import json

from torch_cleave._ops import call


class Profile:
    """Measured costs of one model on one example, for `plan(..., profile=...)` here or on another machine."""

    __module__ = "torch_cleave"

    _text: str

    def __init__(self, *_: object) -> None:
        raise TypeError("a Profile is not made directly\n  use torch_cleave.profile, or Profile.from_json")

    @classmethod
    def from_json(cls, text: str) -> "Profile":
        """Reads what `to_json` or `cleave profile -o` wrote."""
        profile = cls.__new__(cls)
        profile._text = call("_check_profile", text)
        return profile

    def to_json(self) -> str:
        """The profile as text that can be kept."""
        return self._text

    @property
    def times(self) -> dict[str, dict[str, float]]:
        """For each device, the seconds of each node."""
        return {device["device"]: device["times"] for device in json.loads(self._text)["devices"]}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Profile) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return f"<torch_cleave.Profile of {', '.join(self.times)}>"
