"""What the arguments of transformers' models mean: which hold tokens, and how a cache grows. No architecture is named.

transformers itself is not imported: a model that follows these conventions has loaded it.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from torch_cleave._dispatch.calls import ModuleCall
from torch_cleave._dispatch.trees import Builder, Leaves, mapped

CACHE = "past_key_values"
_TOKENS = ("input_ids", "inputs_embeds")
_PER_TOKEN = (*_TOKENS, "position_ids", "token_type_ids", "labels")
_OF_SOURCE = (*_TOKENS, "attention_mask", "encoder_outputs")
_OF_PLAIN_DECODER = {*_TOKENS, "position_ids", "attention_mask", "cache_position", CACHE}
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


def has_growing_cache(call: ModuleCall) -> bool:
    return bool(_growing(call.leaves))


class Conventions:
    """Reads and changes the sizes of one model's calls. For a model that is not transformers', only the batch."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.is_text = is_text_model(model)
        self._encodes_text = getattr(model, "main_input_name", None) == "input_ids"
        self._layers: list[tuple[torch.Tensor, torch.Tensor]] = []  # For each layer: keys and values without tokens.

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
            if name in lengths and len(sizes) > 1:
                sizes[1] = lengths[name]
            if sizes == list(tensor.shape):
                return tensor
            return torch.full(sizes, name.endswith("mask"), dtype=tensor.dtype)

        kwargs = {
            name: mapped(each, lambda it, name=name: resize(name, it))
            for name, each in call.kwargs.items()
            if name != CACHE
        }  # type: ignore[misc]
        if CACHE in call.kwargs:
            kwargs[CACHE] = _resized_cache(call.kwargs[CACHE], own, to)
        args = mapped(call.args, lambda tensor: resize("", tensor))
        return call.with_arguments(args, {name: kwargs[name] for name in call.kwargs})

    def note_decoder(self, step: ModuleCall) -> bool:
        """Learns the cache's form from a step of generation. Returns whether a prompt can then go in pieces."""
        cache = step.kwargs.get(CACHE)
        if _is_plain_decoding(step.kwargs) and all(layer.is_initialized for layer in cache.layers):  # type: ignore[union-attr]
            self._layers = [
                (layer.keys[:1, :, :0].cpu().clone(), layer.values[:1, :, :0].cpu().clone())
                for layer in cache.layers  # type: ignore[union-attr]
            ]
        return bool(self._layers)

    def can_go_in_pieces(self, kwargs: dict[str, Any]) -> bool:
        return bool(self._layers) and _is_plain_decoding(kwargs) and len(kwargs[CACHE].layers) == len(self._layers)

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


def _is_plain_decoding(kwargs: dict[str, Any]) -> bool:
    """Whether a call is a decoder's on tokens alone, with a growing cache, and returns only that and its logits."""
    cache, mask = kwargs.get(CACHE), kwargs.get("attention_mask")
    layers = cache.layers if type(cache).__name__ == "DynamicCache" else []  # type: ignore[union-attr]
    others = {name: value for name, value in kwargs.items() if name not in _OF_PLAIN_DECODER and value is not None}
    return (
        bool(layers)
        and all(type(layer).__name__ in _GROWING_LAYERS for layer in layers)
        and (mask is None or (isinstance(mask, torch.Tensor) and mask.dim() == 2))
        and all(isinstance(value, int) for value in others.values())
        and not any(value for name, value in others.items() if name.startswith("output_"))
        and others.get("use_cache", True)
        and others.get("return_dict", True)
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
    for name in [name for name in last if name != CACHE]:
        last[name] = torch.cat([each[name] for each in outputs], dim=1)[:, -(kwargs.get("logits_to_keep") or 0) :]
    return last


@contextlib.contextmanager
def lengths_from_zero() -> Iterator[None]:
    """For an export. A cache's layer asks whether it is empty only to answer 0, and that would rule empty ones out."""

    def length(layer: Any) -> Any:
        return layer.keys.shape[-2] if layer.is_initialized and layer.keys.dim() > 1 else 0

    layer = getattr(sys.modules.get("transformers.cache_utils"), "DynamicLayer", None)
    with contextlib.nullcontext() if layer is None else mock.patch.object(layer, "get_seq_length", length):
        yield
