"""Makes a TorchScript module of a dispatched decoder, for programs without Python. docs/cache.md has its methods."""

import json
from collections.abc import Callable
from typing import Any

import torch

from torch_cleave._dispatch.calls import ModuleCall
from torch_cleave._dispatch.gate import GATE
from torch_cleave._dispatch.graphs import dynamic_dims, finished
from torch_cleave._dispatch.runner import Runner
from torch_cleave._dispatch.text import Extent, cache_in, join_lengths, lengths_from_zero
from torch_cleave._dispatch.trees import Builder, Flattener, Leaves
from torch_cleave._exported import Serialized
from torch_cleave._exporter import Exporter
from torch_cleave._ops import Error, call


def saved_decoder(runner: Runner) -> Any:
    if "max_piece" not in runner.limits:
        raise Error(
            "of dispatched models, only a decoder of text with a growing cache can be saved\n"
            "  save what torch_cleave.split makes of the original"
        )
    length, piece = runner.limits["max_length"], runner.limits["max_piece"]
    with GATE.alone(), torch.inference_mode(False), torch.no_grad():
        decoder = _Decoder(runner)
        programs = {"prefill": decoder.export_step(2, min(length, 9)), "decode": decoder.export_step(1, min(length, 9))}
        examples = {"prefill": decoder.example(piece, length), "decode": decoder.example(1, length)}
        rare = 0.1 / piece  # Sequences overlap in their steps, so those are what the devices should share evenly.
        module, why_not = runner.split_in_place(
            {**programs, "start": decoder.export_start()},
            {**examples, "start": ()},
            frequency={"prefill": rare, "start": rare},
        )
    if module is None:
        raise Error(
            f"the saved decoder would not fit: {why_not.splitlines()[0]}\n  dispatch it with a smaller max_length"
        )
    plan = json.loads(call("_plan_of", module)) | {"limits": {**runner.limits, "max_batch": 1}}
    module.setattr("_cleave_plan", call("_check_plan", json.dumps(plan)))
    return module


class _Decoder:
    """Exports the model as functions of one row of tokens and of a dict of tensors."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        tokens, conventions = torch.zeros(1, 1, dtype=torch.long), runner.conventions
        self._empty = ModuleCall("", (), {"input_ids": tokens, conventions.cache_name: conventions.plain_cache()})

    def example(self, new: int, total: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        (tokens,), _, cache = self._runner.conventions.resized(self._empty, Extent(1, new, total)).as_example()
        return tokens, cache

    def export_start(self) -> Serialized:
        def start() -> dict[str, torch.Tensor]:
            return {path: torch.zeros(each.shape, dtype=each.dtype) for path, each in self._empty.leaves.cache.items()}

        return self._exporter(lambda _: start, ()).export(None, finished)

    def export_step(self, new: int, total: int) -> Serialized:
        tokens, cache = self.example(new, total)
        shapes = dynamic_dims(tokens, False), {path: dynamic_dims(each, True) for path, each in cache.items()}
        return self._exporter(self._step, (tokens, cache)).export_widest(shapes, finished)

    def _exporter(self, function_of: Callable[[Any], Callable[..., Any]], example: tuple[Any, ...]) -> Exporter:
        model = self._runner.graphs.model
        return Exporter(model, type(model).__name__, function_of, (example, {}), with_gradients=False, on_host=True)

    def _step(self, model: torch.nn.Module) -> Callable[..., Any]:
        limits = self._runner.limits
        options = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}  # type: ignore[operator]

        def step(input_ids: torch.Tensor, cache: dict[str, torch.Tensor]) -> Any:
            join_lengths(cache, self._empty.leaves)
            kwargs = Builder(Leaves([input_ids], [], cache)).build(self._empty.specs[1])
            with lengths_from_zero():
                total = cache_in(kwargs).get_seq_length() + input_ids.shape[1]
                torch._check(input_ids.shape[1] <= limits["max_piece"])
                torch._check(total <= limits["max_length"])
                mask = torch.ones(1, total, dtype=torch.long)
                output = model.forward(**kwargs, **options, attention_mask=mask, use_cache=True, return_dict=True)
            flattener = Flattener(Leaves())
            flattener.flatten(cache_in(kwargs))
            return output.logits[:, -1].clone(), flattener.leaves.cache

        return step
