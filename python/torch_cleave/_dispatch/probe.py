"""Finds out which calls a model's `generate` makes, by running it for three tokens where the model is."""

import functools
import inspect
from typing import Any

import torch

from torch_cleave._copies import copy_with_tensors
from torch_cleave._dispatch.calls import ModuleCall, by_keyword
from torch_cleave._dispatch.trees import mapped
from torch_cleave._exported import quietly
from torch_cleave._ops import Error, first_line, progress

_TEXT_KEYS = {"input_ids", "attention_mask", "token_type_ids", "labels"}
_TOKENS = 3
_ROUNDING = 1e-3
PROMPT_LENGTH = 5


def text_prompt(batch: int, length: int = PROMPT_LENGTH) -> dict[str, torch.Tensor]:
    """A batch of several rows is padded, as generate may drop a mask that hides nothing."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[1:, 0] = 0
    return {"input_ids": torch.zeros_like(mask), "attention_mask": mask}


def calls_of_generate(model: torch.nn.Module, example: dict[str, Any], batch: int) -> list[ModuleCall]:
    """The outermost calls of modules, one of each kind, in order. The last is a step that has a cache to extend."""
    prompt = {name: value for name, value in example.items() if not name.startswith("decoder_")}
    if prompt.keys() <= _TEXT_KEYS:
        prompt = text_prompt(min(batch, 2))
    else:  # A second row keeps the exports from taking the batch for 1.
        rows = 0 if batch == 1 else 1
        prompt = mapped(prompt, lambda each: torch.cat([each, each]) if rows and each.shape[:1] == (1,) else each)
    copy = _safe_to_run(model)
    recorder = _Recorder(copy)
    try:
        with progress("trying generate"), torch.no_grad(), torch.random.fork_rng(devices=[]), quietly():
            options = {
                "max_new_tokens": _TOKENS,
                "min_new_tokens": _TOKENS,
                "num_beams": 1,
                "do_sample": False,
                "num_return_sequences": 1,
            }
            copy.generate(**mapped(prompt, lambda each: each.to(copy.device)), **options)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"{type(model).__name__} cannot generate from the example: {first_line(error)}\n"
            "  give as the example the keywords that you will pass to generate"
        ) from error
    return list(recorder.calls.values())


def is_causal(model: Any) -> bool:
    """Whether a decoder's logits for some tokens are the same whatever follows them."""
    tokens = torch.tensor([[1, 2, 3, 4], [1, 2, 0, 1]], device=model.device)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), quietly():
        first, second = _safe_to_run(model).eval()(input_ids=tokens, use_cache=False, return_dict=True).logits.float()
    difference = (first - second).abs()
    return bool(difference[:2].max() <= _ROUNDING * difference[2:].max())


def _safe_to_run(model: torch.nn.Module) -> Any:
    return copy_with_tensors(model, lambda each, _: each if isinstance(each, torch.nn.Parameter) else each.clone())[0]


class _Recorder:
    def __init__(self, model: torch.nn.Module) -> None:
        self.calls: dict[object, ModuleCall] = {}
        self._depth = 0
        for path, module in model.named_modules():
            module.forward = functools.wraps(module.forward)(functools.partial(self._call, path, module.forward))

    def _call(self, path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._depth == 0:
            arguments = mapped(by_keyword(inspect.signature(forward), args, kwargs), torch.Tensor.cpu)
            call = ModuleCall(path, *arguments)
            self.calls.pop(call.key, None)
            self.calls[call.key] = call
        self._depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self._depth -= 1
