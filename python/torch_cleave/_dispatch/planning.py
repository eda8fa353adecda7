"""Places a model's weights, for the largest calls that it is to take."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch_cleave._config import to_json
from torch_cleave._dispatch.calls import ModuleCall
from torch_cleave._dispatch.graphs import ANY_MODE, CACHE_KEY, Graph, Graphs
from torch_cleave._dispatch.text import Conventions, Extent, has_growing_cache
from torch_cleave._exported import import_programs
from torch_cleave._modules import typed
from torch_cleave._ops import Error, call_long
from torch_cleave._plan import Plan
from torch_cleave._support import take_predicates

USUAL_LENGTH = 2048  # Where the search starts. It goes on only as long as that moves no more weights to the host.
_SHORTEST = 8
_USUAL_PIECE = 128
_CLOSE_ENOUGH = 1 + 1 / 16
_SAFETY = 0.98  # No placement fills every device to the last byte.


def planner_arguments(module: Any, examples: Mapping[str, Any], config: Mapping[str, Any]) -> tuple[Any, ...]:
    """The module, the examples, the config and the nodes that each device refuses, as the operators take them."""
    pairs = tuple((method, typed(example)) for method, example in examples.items())
    devices, masks = take_predicates(config["devices"], lambda: call_long("_describe_nodes", module, pairs))
    return module, pairs, to_json(**{**config, "devices": devices, "cache": CACHE_KEY}), masks


class Attempt(NamedTuple):
    """A plan for one module, each of whose methods is a graph with its largest call."""

    plan: Plan
    module: Any
    methods: dict[str, tuple[Graph, ModuleCall]]
    limits: dict[str, int]


class _Refusal(Error):
    """Nothing fits."""


class Planner:
    """Plans `expected`, a call for each method, at other sizes.

    Args:
        as_given: Further methods, whose calls keep their sizes.
        in_pieces: The methods are "prefill" and "decode" of a decoder, whose prompts can go in pieces.
    """

    def __init__(
        self,
        graphs: Graphs,
        conventions: Conventions,
        expected: Mapping[str, ModuleCall],
        as_given: Mapping[str, ModuleCall],
        config: Mapping[str, Any],
        batch: int,
        in_pieces: bool,
    ) -> None:
        self._graphs, self._conventions, self._expected, self._as_given = graphs, conventions, expected, as_given
        self._config, self._batch, self._in_pieces = config, batch, in_pieces
        self._imported: tuple[list[Graph], Any] = [], None
        self._why_not = ""
        self._shard = "off"

    def with_fewest_cuts(self, search: Callable[[], Attempt]) -> Attempt:
        """Looking for shards and chunks takes long, so `search` first goes without. Shorter pieces often do instead."""
        allowed = self._config.get("shard", "auto")
        try:
            whole = search()
        except _Refusal:
            if allowed == "off":
                raise
            self._shard = allowed
            return search()
        if allowed == "off" or (allowed == "auto" and _weights_on_host(whole.plan) == 0):
            return whole
        self._shard = allowed
        length = whole.limits.get("max_length", 0)
        cut = self._attempt(length, whole.limits.get("max_piece", length))
        if cut is None or not cut.plan.cuts:
            self._shard = "off"
        return cut or whole

    def for_length(self, length: int) -> Attempt:
        """With the longest pieces that fit. A model without tokens has the length 0."""
        piece = min(length, USUAL_LENGTH)
        while (attempt := self._attempt(length, piece)) is None:
            if not self._in_pieces or piece <= 2:
                raise self._refusal(length)
            piece = max(piece // 4, 2)
        return attempt

    def for_longest(self, most: int) -> Attempt:
        """For the longest that fits, up to `most`."""
        length = min(most, USUAL_LENGTH)
        too_long = None
        while (best := self._attempt(length, _USUAL_PIECE)) is None:
            if length <= _SHORTEST:
                raise self._refusal(length)
            length, too_long = length // 2, length
        on_host = _weights_on_host(best.plan)

        def is_good(attempt: Attempt) -> bool:
            return attempt.limits["max_length"] <= USUAL_LENGTH or _weights_on_host(attempt.plan) <= on_host

        if too_long is None and length < most:
            longest = self._attempt(most, _USUAL_PIECE)
            best, too_long = (longest, None) if longest and is_good(longest) else (best, most)
        return best if too_long is None else self._bisect(best, too_long, is_good)

    def with_spare_cache(self, tight: Attempt) -> Attempt:
        """The same with room for one more cache, if that moves no weights to the host.

        In `output = model.generate(...)`, the last output and its cache are still there during the next call.
        """
        length = tight.limits.get("max_length", 0)
        piece = tight.limits.get("max_piece", length)
        has_cache = any("cache_bytes" in device for device in tight.plan.devices)
        for each in dict.fromkeys([piece, max(piece // 4, 2) if self._in_pieces else piece] if has_cache else []):
            roomy = self._attempt(length, each, spare=1)
            if roomy and _weights_on_host(roomy.plan) <= _weights_on_host(tight.plan):
                return roomy
        return tight

    def _bisect(self, best: Attempt, too_long: int, is_good: Callable[[Attempt], bool]) -> Attempt:
        """Each attempt takes a while, so it goes by the free memory of the last plan that fitted, while that helps."""
        trusts_estimate = True
        while True:
            length = best.limits["max_length"]
            likely, most = _lengths_that_fit(best.plan, length)
            if min(too_long, most) <= length * _CLOSE_ENOUGH + 1:
                return best
            is_useful = trusts_estimate and length * _CLOSE_ENOUGH < likely < too_long
            middle = round(likely if is_useful else math.sqrt(length * min(too_long, most)))
            attempt = self._attempt(middle, _USUAL_PIECE)
            if attempt and is_good(attempt):
                best = attempt
            else:
                too_long, trusts_estimate = middle, False

    def _refusal(self, length: int) -> Error:
        sizes = f"max_batch {self._batch}" + (f" and max_length {length}" if length else "")
        cause = self._why_not.replace("add the host with --device cpu", 'add "cpu" to the devices')
        return _Refusal(f"for {sizes}, {cause}")

    def _largest(self, method: str, call: ModuleCall, length: int, piece: int) -> ModuleCall:
        own = self._conventions.extent_of(call)
        source = length if own.source else 0
        if self._in_pieces and method == "prefill":
            new, total = piece, length
        elif has_growing_cache(call):
            new, total = own.new, length
        elif own.new and not any(name.startswith("decoder_") for name in call.kwargs) and method != "decode":
            new, total = length, length
        else:  # The start of a decoder that follows an encoder, or a step whose state does not grow.
            new, total = own.new, own.total
        return self._conventions.resized(call, Extent(self._batch, new, total, source))

    def _attempt(self, length: int, piece: int, spare: int = 0) -> Attempt | None:
        piece = min(piece, length) if self._in_pieces else length
        calls = {method: self._largest(method, call, length, piece) for method, call in self._expected.items()}
        calls |= self._as_given
        graphs = [self._graphs.find_or_capture(call) for call in calls.values()]
        if graphs != self._imported[0]:
            programs = {method: graph.program for method, graph in zip(calls, graphs, strict=True)}
            self._imported = graphs, import_programs(programs, ANY_MODE)
        config = {**self._config, "shard": self._shard, "in_flight": self._config.get("in_flight", 1) + spare}
        if "decode" in calls:  # For each token that is generated, about one is in the prompt.
            config.setdefault("frequency", {method: 1 / piece for method in calls if method != "decode"})
        examples = {method: call.as_example() for method, call in calls.items()}
        text, self._why_not = call_long("_try_plan", *planner_arguments(self._imported[1], examples, config))
        if text is None:
            return None
        limits = {"max_batch": self._batch} if self._batch else {}
        limits |= {"max_length": length} if length else {}
        limits |= {"max_piece": piece} if self._in_pieces else {}
        plan = Plan.from_json(json.dumps(json.loads(text) | {"limits": limits}))
        return Attempt(
            plan, self._imported[1], dict(zip(calls, zip(graphs, calls.values(), strict=True), strict=True)), limits
        )


def _weights_on_host(plan: Plan) -> int:
    return sum(each["weight_bytes"] + each.get("file_bytes", 0) for each in plan.devices if each["device"] == "cpu")


def _lengths_that_fit(plan: Plan, length: int) -> tuple[float, float]:
    """From a plan for `length`: the length that is likely to fit, and one at which its cache would fill the rest."""
    devices = [each for each in plan.devices if each["memory"] is not None]
    cache = sum(each.get("cache_bytes", 0) for each in devices)
    if len(devices) < len(plan.devices) or cache == 0:
        return 0, math.inf
    free = sum(each["memory"] - each["reserve"] - each["peak_bytes"] for each in devices)
    growing = sum(each["peak_bytes"] - each["weight_bytes"] for each in devices)
    return _SAFETY * length * (1 + free / growing), length * (1 + free / cache)
