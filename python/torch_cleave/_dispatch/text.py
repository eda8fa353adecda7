"""What the arguments of transformers' models mean: which hold tokens, and how a cache grows. No architecture is named.

transformers itself is not imported: a model that follows these conventions has loaded it.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_map

from torch_cleave._dispatch.calls import ModuleCall
from torch_cleave._dispatch.trees import Builder, Leaves, is_transformers_cache, mapped

_TOKENS = ("input_ids", "inputs_embeds")
_PER_TOKEN = (*_TOKENS, "position_ids", "token_type_ids", "labels")
_OF_SOURCE = (*_TOKENS, "attention_mask", "encoder_outputs")
_CAN_BE_JOINED = ("use_cache", "return_dict", "logits_to_keep", "output_hidden_states")
_CAN_BE_CUT = {*_TOKENS, "position_ids", "attention_mask", "cache_position"}
_GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class Extent(NamedTuple):
    """The size of a call. What a call does not have is 0.

    Attributes:
        batch: Its rows.
        new: The tokens that it brings.
        total: Those, and the ones in its cache.
        source: For an encoder-decoder, the tokens of the encoder.
    """

    batch: int
    new: int = 0
    total: int = 0
    source: int = 0


def is_text_model(model: torch.nn.Module) -> bool:
    """Whether a model of transformers takes or generates tokens."""
    return getattr(model, "main_input_name", None) == "input_ids" or can_generate(model)


def can_generate(model: Any) -> bool:
    return hasattr(model, "generate") and hasattr(model, "can_generate") and bool(model.can_generate())


def setting(model: Any, kwargs: dict[str, Any], name: str) -> Any:
    """What `generate` takes for one of its options."""
    given = kwargs.get(name) or getattr(kwargs.get("generation_config"), name, None)
    return given or getattr(model.generation_config, name, None)


def rows_for_each_prompt(model: Any, kwargs: dict[str, Any]) -> int:
    return max(int(setting(model, kwargs, name) or 1) for name in ("num_beams", "num_return_sequences"))


def longest_of(model: Any) -> int | None:
    """The most tokens that a model was made for, if its config says."""
    config = model.config.get_text_config(decoder=True)
    names = ("max_position_embeddings", "max_target_positions", "n_positions")
    return next((value for name in names if (value := getattr(config, name, None) or 0) > 0), None)


def _prefix(kwargs: dict[str, Any]) -> str:
    return "decoder_" if any(kwargs.get(f"decoder_{name}") is not None for name in _TOKENS) else ""


def _length_in(kwargs: dict[str, Any], names: list[str]) -> int:
    for value in (kwargs[name] for name in names if kwargs.get(name) is not None):
        tensor = value if isinstance(value, torch.Tensor) else value[0]
        return int(tensor.shape[1]) if tensor.dim() > 1 else 0
    return 0


def _growing(leaves: Leaves) -> list[str]:
    """The paths of the keys and values that have one entry for each token."""
    paths = [path for path, each in leaves.cache.items() if path.endswith((".keys", ".values")) and each.dim() == 4]
    return [path for path in paths if path in leaves.owners and "max_cache_len" not in leaves.owners[path][0]]


def cache_in(kwargs: Mapping[str, Any]) -> Any:
    return next(filter(is_transformers_cache, kwargs.values()), None)


def without_cache(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if value is not None and not is_transformers_cache(value)}


def has_growing_cache(call: ModuleCall) -> bool:
    return bool(_growing(call.leaves))


class Conventions:
    """Reads and changes the sizes of one model's calls. For a model that is not transformers', only the batch."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.is_text = is_text_model(model)
        self._encodes_text = getattr(model, "main_input_name", None) == "input_ids"
        self._layers: list[tuple[torch.Tensor, torch.Tensor]] = []  # For each layer: keys and values without tokens.
        self._has_mask = False
        self.cache_name = ""  # A decoder's keyword for its cache, which differs between versions of transformers.

    def extent_of(self, call: ModuleCall) -> Extent:
        batch = next((len(each) for each in call.leaves.tensors if each.dim() > int(self.is_text)), 0)
        if not self.is_text:
            return Extent(batch)
        prefix, cache = _prefix(call.kwargs), call.leaves.cache
        new = _length_in(call.kwargs, [prefix + name for name in _TOKENS])
        lengths = [cache[path].shape[2] for path in _growing(call.leaves) if "cross_attention" not in path]
        source = _length_in(call.kwargs, [*_TOKENS, "encoder_outputs"]) if prefix and self._encodes_text else 0
        return Extent(batch, new, new + max([0, *lengths, *call.leaves.numbers]), source)

    def resized(self, call: ModuleCall, to: Extent) -> ModuleCall:
        """A call like this one, of another size. Its tensors hold zeros, and its masks ones."""
        own, prefix = self.extent_of(call), _prefix(call.kwargs)
        lengths = dict.fromkeys(_OF_SOURCE, to.source) if own.source else {}
        if own.new:
            lengths |= {prefix + name: to.new for name in _PER_TOKEN} | {"labels": to.new}
            lengths[prefix + "attention_mask"] = to.total

        def resize(name: str, tensor: torch.Tensor) -> torch.Tensor:
            sizes = list(tensor.shape)
            if name == "cache_position":
                return torch.arange(to.total - to.new, to.total)
            if sizes and sizes[0] == own.batch:
                sizes[0] = to.batch
            if name in lengths and len(sizes) > 1 and not (name.endswith("mask") and len(sizes) > 2):
                sizes[1] = lengths[name]
            if sizes == list(tensor.shape):
                return tensor
            return torch.full(sizes, name.endswith("mask"), dtype=tensor.dtype)

        kwargs = {
            name: _resized_cache(each, own, to)
            if is_transformers_cache(each)
            else mapped(each, functools.partial(resize, name))
            for name, each in call.kwargs.items()
        }
        return call.with_arguments(mapped(call.args, functools.partial(resize, "")), kwargs)

    def note_decoder(self, step: ModuleCall) -> bool:
        """Learns a causal model's cache from a step of generation. Returns whether a prompt can then go in pieces."""
        layers = _growing_layers(cache_in(step.kwargs))
        if layers and _is_on_tokens_alone(step.kwargs) and all(layer.is_initialized for layer in layers):
            self.cache_name = next(name for name, value in step.kwargs.items() if is_transformers_cache(value))
            self._has_mask = step.kwargs.get("attention_mask") is not None
            self._layers = [
                (each.keys[:1, :, :0].cpu().clone(), each.values[:1, :, :0].cpu().clone()) for each in layers
            ]
        return bool(self._layers)

    def can_go_in_pieces(self, model: Any, kwargs: dict[str, Any]) -> bool:
        """Whether a call of the model is a decoder's, with a growing cache or none."""
        cache = cache_in(kwargs)
        return (
            bool(self._layers)
            and (cache is None or len(_growing_layers(cache)) == len(self._layers))
            and _is_on_tokens_alone(kwargs)
            and getattr(model.config, "is_causal", True)
            and kwargs.get("return_dict", model.config.return_dict) is not False
            and not kwargs.get("output_attentions", model.config.output_attentions)
        )

    def as_planned(self, kwargs: dict[str, Any], cache: Any, extent: Extent) -> dict[str, Any]:
        """A decoder's arguments with this cache, in the form of the plan's calls, so that they need no other graph.

        `generate` leaves out a mask that hides nothing in some versions, and not in others.
        """
        planned = without_cache(kwargs) | {self.cache_name: cache, "use_cache": True, "return_dict": True}
        mask: Any = planned.pop("attention_mask", None)
        if mask is None and self._has_mask:
            mask = torch.ones(extent.batch, extent.total, dtype=torch.long)
        return planned if mask is None or (not self._has_mask and mask.all()) else planned | {"attention_mask": mask}

    def is_call_of_forward(self, model: Any, example: ModuleCall) -> bool:
        """Whether the example of a model that generates is also one that `forward` takes."""
        has_targets = bool(_prefix(example.kwargs)) or example.kwargs.get("labels") is not None
        return has_targets or not model.config.is_encoder_decoder

    def new_cache(self, model: Any) -> Any:
        """The cache that a model makes itself when it is given none."""
        return sys.modules["transformers.cache_utils"].DynamicCache(config=model.config)

    def start_cache(self, cache: Any, batch: int) -> None:
        """Gives an empty cache tensors without tokens, so that one graph serves a prompt's start and its rest."""
        for layer, parts in zip(cache.layers, self._layers, strict=True):
            if not layer.is_initialized:
                keys, values = (each.new_empty(batch, *each.shape[1:]) for each in parts)
                layer.lazy_initialization(keys, values)
                layer.keys, layer.values = keys, values

    def plain_cache(self) -> Any:
        """A started cache for one row that keeps every token, even in layers that attend to a window."""
        library = sys.modules["transformers.cache_utils"]
        cache = library.DynamicCache()
        cache.layers = [library.DynamicLayer() for _ in self._layers]
        self.start_cache(cache, 1)
        return cache


def _growing_layers(cache: Any) -> list[Any]:
    """A cache's layers, if all of them just gather keys and values, and otherwise none."""
    layers = cache.layers if type(cache).__name__ == "DynamicCache" else []
    return layers if all(type(layer).__name__ in _GROWING_LAYERS for layer in layers) else []


def _is_on_tokens_alone(kwargs: dict[str, Any]) -> bool:
    """Whether a call has only the arguments that `piece_of` can cut, and asks only for what `joined` can join."""
    mask = kwargs.get("attention_mask")
    others = {name: value for name, value in without_cache(kwargs).items() if name not in _CAN_BE_CUT}
    return (mask is None or (isinstance(mask, torch.Tensor) and mask.dim() == 2)) and all(
        (name in _CAN_BE_JOINED and isinstance(value, int)) or (name.startswith("output_") and value is False)
        for name, value in others.items()
    )


def _resized_cache(cache: Any, own: Extent, to: Extent) -> Any:
    flat = ModuleCall("", (cache,), {})
    past, tensors = to.total - to.new, {}
    growing = set(_growing(flat.leaves))
    for path, tensor in flat.leaves.cache.items():
        sizes = list(tensor.shape)
        if sizes and sizes[0] == own.batch:
            sizes[0] = to.batch
        if path in growing and "cross_attention" in path:
            sizes[2] = to.source or sizes[2]
        elif path in growing:
            window = flat.leaves.owners[path][0].get("sliding_window")
            sizes[2] = min(past, window - 1) if window else past
        tensors[path] = torch.empty(sizes, dtype=tensor.dtype)
    numbers = [past] * len(flat.leaves.numbers)
    return Builder(Leaves(flat.leaves.tensors, numbers, tensors)).build(flat.specs[0])[0]


def piece_of(kwargs: dict[str, Any], extent: Extent, start: int, end: int) -> dict[str, Any]:
    """The arguments for the new tokens from `start` to `end`, once those before are in the cache."""
    piece = dict(kwargs)
    for name, value in kwargs.items():
        if name in _PER_TOKEN and value is not None:
            piece[name] = value[..., start:end] if name == "position_ids" else value[:, start:end]
    if kwargs.get("cache_position") is not None:
        piece["cache_position"] = kwargs["cache_position"][start:end]
    if kwargs.get("attention_mask") is not None:
        piece["attention_mask"] = kwargs["attention_mask"][:, : extent.total - extent.new + end]
    return piece


def joined(outputs: list[Any], kwargs: dict[str, Any]) -> Any:
    """The output of a whole prompt, from those of its pieces."""
    last = outputs[-1]
    if len(outputs) > 1:
        for name in without_cache(last):
            last[name] = tree_map(lambda *parts: torch.cat(parts, dim=1), *(each[name] for each in outputs))
        last["logits"] = last["logits"][:, -(kwargs.get("logits_to_keep") or 0) :]
    return last


def join_lengths(cache: dict[str, torch.Tensor], example: Leaves) -> None:
    """Tells an export which tensors of the cache are equally long. With one size for them all, it is quicker."""
    lengths: dict[object, Any] = {}
    for path in _growing(example):
        kind = "cross_attention" in path, example.owners[path][0].get("sliding_window"), example.cache[path].shape[2]
        torch._check(cache[path].shape[2] == lengths.setdefault(kind, cache[path].shape[2]))


@contextlib.contextmanager
def lengths_from_zero() -> Iterator[None]:
    """For an export. A cache's layer asks whether it is empty only to answer 0, and that would rule empty ones out."""

    def length(layer: Any) -> Any:
        return layer.keys.shape[-2] if layer.is_initialized and layer.keys.dim() > 1 else 0

    layer = getattr(sys.modules.get("transformers.cache_utils"), "DynamicLayer", None)
    with contextlib.nullcontext() if layer is None else mock.patch.object(layer, "get_seq_length", length):
        yield
