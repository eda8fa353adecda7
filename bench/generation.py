"""Generation with pretrained models: checks dispatch against eager mode, and times it beside accelerate.

usage: generation.py check    SmolLM2 on two devices of 300 MiB, flan-t5-small and whisper-tiny: tokens and peaks
       generation.py speed    SmolLM2's decoding, in turns with eager mode and accelerate, and the bytes that cross
       generation.py fused    SmolLM2's prompts and decoding on the host, with and without `fuse`
       generation.py memory   1,000 generations

transformers downloads the models. It exits with 1 if a check fails.
"""

import gc
import math
import statistics
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch_cleave
import torch_cleave.sim
import transformers
from timing import median_ratio, turns_of

MIB = 2**20
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Cleave splits a model over several devices, and keeps each layer's cache beside that layer. "
GREEDY = {"do_sample": False, "num_beams": 1}


def load(kind: str, name: str) -> Any:
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def prompt(name: str, length: int) -> dict[str, torch.Tensor]:
    ids = transformers.AutoTokenizer.from_pretrained(name)(STORY * length, return_tensors="pt").input_ids[:, :length]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def dispatch(model: Any, cap: int, example: Any = None, **limits: int) -> tuple[Any, Any, float]:
    """The model on two capped devices, its plan, and the seconds that took."""
    gc.collect()
    for index in range(2):
        torch_cleave.sim.set_memory(index, cap)
    start = time.perf_counter()
    result = torch_cleave.dispatch(model, example, devices=["sim:0", "sim:1"], **limits)
    return result, torch_cleave.plan_of(result), time.perf_counter() - start


def check_model(name: str, kind: str, cap: int) -> None:
    model = load(kind, name)
    sound = torch.sin(torch.arange(48_000) ** 1.1 / 20).numpy()
    example = None
    if model.main_input_name != "input_ids":
        example = dict(
            transformers.AutoProcessor.from_pretrained(name)(sound, sampling_rate=16_000, return_tensors="pt")
        )
    dispatched, plan, seconds = dispatch(model, cap, example)
    length = plan.limits["max_length"]
    # A long prompt, and then new tokens up to the limit. Whisper starts with four tokens of its own.
    new = length - 4 if model.config.is_encoder_decoder else 256
    inputs = example or prompt(name, length if model.config.is_encoder_decoder else length - new)
    torch_cleave.sim.reset_peaks()
    options = {"max_new_tokens": new, "min_new_tokens": new, **GREEDY}
    tokens = dispatched.generate(**inputs, **options)
    ratio = max(torch_cleave.sim.peak_bytes(at) / each["peak_bytes"] for at, each in enumerate(plan.devices[:2]))
    is_equal = torch.equal(tokens, model.generate(**inputs, **options))
    cells = [
        name,
        cap // MIB,
        f"{seconds:.1f}",
        length,
        tokens.shape[1],
        "equal" if is_equal else "DIFFERENT",
        f"{ratio:.4f}",
    ]
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    assert is_equal and ratio <= 1


def check() -> None:
    print("| model | MiB on each device | dispatch, seconds | max_length | tokens | beside eager | peak over plan |")
    check_model(SMOL, "AutoModelForCausalLM", 300 * MIB)
    check_model("google/flan-t5-small", "AutoModelForSeq2SeqLM", 200 * MIB)
    check_model("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", 150 * MIB)


class Clock(transformers.StoppingCriteria):
    """Notes when each token is ready."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)


def seconds_per_token(model: Any, inputs: dict[str, torch.Tensor], new: int) -> float:
    clock = Clock()
    model.generate(**inputs, max_new_tokens=new, min_new_tokens=new, stopping_criteria=[clock], **GREEDY)
    return (clock.times[-1] - clock.times[0]) / (new - 1)


def speed() -> None:
    import accelerate

    new, lengths = 32, (64, 2048)
    eager = load("AutoModelForCausalLM", SMOL)
    on_host = torch_cleave.dispatch(eager, devices=["cpu"], max_length=max(lengths))
    on_sims, plan, _ = dispatch(eager, 330 * MIB, max_length=max(lengths))
    for index in range(2):
        torch_cleave.sim.set_memory(index, None)
    peer = load("AutoModelForCausalLM", SMOL)
    device_map = {
        f"model.layers.{at}": str(next(each.parameters()).device) for at, each in enumerate(on_sims.model.layers)
    }
    device_map |= dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], str(on_sims.lm_head.weight.device)
    )
    peer = accelerate.dispatch_model(peer, device_map, skip_keys=peer._skip_keys_device_placement)
    models = {"eager": eager, "dispatch on the host": on_host, "dispatch": on_sims, "accelerate": peer}

    print(
        "| tokens | "
        + " | ".join(f"{name}, ms" for name in models)
        + " | host over eager | dispatch over eager | over accelerate |"
    )
    for length in lengths:
        inputs = prompt(SMOL, length - new)
        rounds = [
            [seconds_per_token(each, inputs, new) for each in models.values()] for _ in range(5 if length < 1000 else 3)
        ]
        times = [statistics.median(column) for column in zip(*rounds, strict=True)]
        ratios = [statistics.median(each[a] / each[b] for each in rounds) for a, b in ((1, 0), (2, 0), (2, 3))]
        print(
            f"| {length} | "
            + " | ".join([*(f"{1e3 * each:.1f}" for each in times), *(f"{each:.2f}" for each in ratios)])
            + " |",
            flush=True,
        )

    cache = sum(each.get("cache_bytes", 0) for each in plan.devices)
    crossed = bytes_crossing(on_sims, prompt(SMOL, max(lengths) - 2))
    print(f"a token at {max(lengths)} moves {crossed:,} bytes, which is {crossed / cache:.2%} of a cache of {cache:,}")


def bytes_crossing(model: Any, inputs: dict[str, torch.Tensor]) -> int:
    """The bytes of all the copies that the profiler sees during one step of decoding, between devices or not."""
    cache = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True, **GREEDY)
    longer = {"input_ids": cache.sequences, "attention_mask": torch.ones_like(cache.sequences)}
    with torch.profiler.profile(record_shapes=True) as profile:
        model.generate(**longer, past_key_values=cache.past_key_values, max_new_tokens=1, **GREEDY)
    sizes = {"float": 4, "long int": 8, "bool": 1}
    copies = [each for each in profile.events() or [] if each.name == "aten::_to_copy"]
    return sum(math.prod(each.input_shapes[0]) * sizes.get(each.input_dtypes[0], 8) for each in copies)


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / MIB


def fused() -> None:
    eager = load("AutoModelForCausalLM", SMOL)
    models = [torch_cleave.dispatch(eager, devices=["cpu"], max_length=256, fuse=each) for each in (True, False)]
    models.append(eager)
    inputs = prompt(SMOL, 128)
    prompts = [partial(each.generate, **inputs, max_new_tokens=1, **GREEDY) for each in models]
    tokens = [each.generate(**inputs, max_new_tokens=32, **GREEDY) for each in models]
    assert all(torch.equal(each, tokens[-1]) for each in tokens)
    print("| work | threads | fused, ms | speed over dispatch without fuse | over eager |")
    for threads in (1, 2):
        torch.set_num_threads(threads)
        steps = zip(*([seconds_per_token(each, inputs, 16) for each in models] for _ in range(5)), strict=True)
        for work, (own, *others) in (("128 tokens", turns_of(prompts, 5, 0)), ("one token", list(steps))):
            ratios = " | ".join(f"{median_ratio(other, own):.2f}" for other in others)
            print(f"| {work} | {threads} | {1e3 * statistics.median(own):.1f} | {ratios} |", flush=True)


def memory() -> None:
    dispatched, _, _ = dispatch(load("AutoModelForCausalLM", SMOL), 300 * MIB, max_length=256)
    inputs = prompt(SMOL, 16)
    print("| generations | resident MiB | bytes on the devices |")
    for done in range(1, 1001):
        dispatched.generate(
            **{name: each[:, : 2 + done % 15] for name, each in inputs.items()}, max_new_tokens=2, **GREEDY
        )
        if done in (50, 500, 1000):
            print(
                f"| {done} | {resident_mib():.0f} | {sum(map(torch_cleave.sim.allocated_bytes, range(2))):,} |",
                flush=True,
            )


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    commands = {"check": check, "speed": speed, "fused": fused, "memory": memory}
    if len(sys.argv) != 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]]()


if __name__ == "__main__":
    main()
