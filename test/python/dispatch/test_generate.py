"""`dispatch` of small transformers with random weights. The oracle is the model in eager mode."""

import gc
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_cleave
import torch_cleave.sim
from torch.testing import assert_close

transformers = pytest.importorskip("transformers")

# With the usual small weights, a model repeats one token whatever its cache holds.
SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "initializer_range": 0.3,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": None}
PINS = {"devices": ["sim:0", "sim:1"], "pin": {"model.layers.0": "sim:0", "model.layers.1": "sim:1"}}
DETAILS = {"return_dict_in_generate": True, "output_logits": True}


def decoder(name="llama", **config):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name, **SMALL, **HEADS, **config)
    ).eval()


def prompt(rows, length):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[1:, :2] = 0
    return {"input_ids": torch.randint(1, 64, (rows, length)), "attention_mask": mask}


def assert_generates_alike(dispatched, model, inputs, **options):
    """Returns the dispatched model's output."""
    outputs = []
    for each in (model, dispatched):
        torch.manual_seed(1)
        outputs.append(each.generate(**inputs, **DETAILS, **options))
    assert_close(*((each.sequences, each.logits) for each in outputs), rtol=1e-3, atol=1e-3)
    return outputs[1]


def assert_within_plan(dispatched):
    for index, device in enumerate(torch_cleave.plan_of(dispatched).devices[:2]):
        assert torch_cleave.sim.peak_bytes(index) <= device["peak_bytes"]


@pytest.mark.parametrize(
    "devices",
    [{"devices": ["cpu"]}, {"devices": ["sim:0", "cpu"], "pin": {"model.layers.0": "cpu", "model.layers.1": "sim:0"}}],
)
def test_with_fuse_the_hosts_layers_run_in_cleaves_kernels(devices):
    model = decoder()
    dispatched = torch_cleave.dispatch(model, **devices, max_batch=2, max_length=32, fuse=True)
    for rows in (1, 2):
        assert_generates_alike(dispatched, model, prompt(rows, 9), max_new_tokens=6, do_sample=False)
    with torch.profiler.profile() as profile:
        dispatched.generate(**prompt(1, 9), max_new_tokens=2)
    names = {event.name for event in profile.events()}
    assert "cleave::fused" in names
    if devices["devices"] == ["cpu"] and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert not names & {"aten::linear", "aten::scaled_dot_product_attention"}


@pytest.mark.parametrize("overflow", ["stream", "auto"])
def test_a_decoder_that_fits_no_device_streams_from_its_checkpoint(overflow, tmp_path):
    config = transformers.AutoConfig.for_model("llama", **SMALL | {"intermediate_size": 4096}, **HEADS)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    devices = ["sim:0=1800KiB", f"cpu={2**24 + 2**20}"]
    dispatched = torch_cleave.dispatch(model, devices=devices, max_length=12, overflow=overflow)
    plan = torch_cleave.plan_of(dispatched)
    torch_cleave.sim.set_memory(0, "1800KiB")
    assert_generates_alike(dispatched, model, prompt(1, 6), max_new_tokens=4)
    inputs = prompt(1, 4)  # This call needs a further graph.
    assert_close(
        dispatched(**inputs, labels=inputs["input_ids"]).loss, model(**inputs, labels=inputs["input_ids"]).loss
    )
    if overflow == "stream":
        assert "disk" in plan.homes.values() and {stage["device"] for stage in plan.stages} == {"sim:0"}
        (tmp_path / "model.safetensors").write_bytes(b"")
        with pytest.raises(RuntimeError, match="safetensors has changed"):
            dispatched.generate(**prompt(1, 6), max_new_tokens=2)


def test_the_ways_of_generating_give_eager_modes_tokens_with_the_cache_beside_its_layers():
    model = decoder()
    dispatched = torch_cleave.dispatch(model, max_batch=4, max_length=24, **PINS)
    assert dispatched.config == model.config and dispatched.device == torch.device("cpu")
    first = assert_generates_alike(dispatched, model, prompt(4, 8), max_new_tokens=4, do_sample=True)
    assert [str(layer.keys.device) for layer in first.past_key_values.layers] == ["sim:0", "sim:1"]
    assert first.past_key_values.layers[0].keys.shape[2] == 11
    del first
    assert_generates_alike(dispatched, model, prompt(2, 12), max_new_tokens=12, num_beams=2)
    stop = [lambda tokens, scores, **_: torch.full([len(tokens)], tokens.shape[1] == 9)]
    assert (
        assert_generates_alike(
            dispatched, model, prompt(3, 5), max_new_tokens=12, stopping_criteria=stop
        ).sequences.shape[1]
        == 9
    )

    inputs = prompt(2, 6)
    turn = dispatched.generate(**inputs, max_new_tokens=4, **DETAILS)
    tokens = torch.cat([turn.sequences, prompt(2, 5)["input_ids"]], 1)
    longer = {"input_ids": tokens, "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 9), value=1)}
    second = dispatched.generate(**longer, past_key_values=turn.past_key_values, max_new_tokens=6)
    assert torch.equal(second, model.generate(**longer, max_new_tokens=6))
    assert len(dispatched._cleave_runner.graphs.all) == 2  # All of that took only the plan's prefill and decode.
    assert_within_plan(dispatched)

    for options, limit in [({"num_beams": 3}, "max_batch is 4"), ({"max_new_tokens": 19}, "max_length is 24")]:
        with pytest.raises(torch_cleave.Error, match=limit):
            dispatched.generate(**prompt(2, 6), **options)
    with pytest.raises(torch_cleave.Error, match="max_length is 24"):
        dispatched(**prompt(2, 25))
    output, expected = dispatched(**inputs, output_hidden_states=True), model(**inputs, output_hidden_states=True)
    assert type(output) is type(expected)
    assert_close((output.logits, output.hidden_states), (expected.logits, expected.hidden_states), rtol=1e-3, atol=1e-3)


def test_it_takes_the_longest_that_fits_with_a_long_prompt_in_pieces_and_saves_for_cpp(tmp_path):
    model = decoder(max_position_embeddings=4096)
    for index in range(2):
        torch_cleave.sim.set_memory(index, torch_cleave.sim.allocated_bytes(index) + 900 * 2**10)
    dispatched = torch_cleave.dispatch(model, devices=["sim:0", "sim:1"])
    plan = torch_cleave.plan_of(dispatched)
    length = plan.limits["max_length"]
    assert plan.limits["max_piece"] < length < 4096 and f"max_length {length}" in str(plan)
    assert max(device["peak_bytes"] / device["memory"] for device in plan.devices) > 0.9
    inputs = prompt(1, length - 5)
    expected = assert_generates_alike(dispatched, model, inputs, max_new_tokens=5).sequences[0, -5:].tolist()
    assert_within_plan(dispatched)

    torch_cleave.save(dispatched, tmp_path / "decoder.pt")
    if shutil.which("generate") is None:
        pytest.skip("the examples are not built")
    command = ["generate", tmp_path / "decoder.pt", "5", *map(str, inputs["input_ids"][0].tolist())]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == list(
        map(str, expected)
    )
    command[2] = "7"
    assert f"max_length is {length}" in subprocess.run(command, capture_output=True, text=True).stderr
    saved = torch_cleave.load(tmp_path / "decoder.pt", "cpu")
    with pytest.raises(torch.jit.Error, match="at most 128"):
        saved.prefill(prompt(1, 129)["input_ids"], saved.start())

    # With the logits of every token, and no cache of the caller's.
    found, expected = (each(**inputs, use_cache=False) for each in (dispatched, model))
    assert_close(dict(found), dict(expected), rtol=1e-3, atol=1e-3)
    with pytest.raises(torch.OutOfMemoryError, match="each output that you keep"):
        [dispatched.generate(**inputs, max_new_tokens=2, **DETAILS) for _ in range(10)]  # Ten caches fill a device.


def test_bfloat16_gives_eager_modes_logits_bit_for_bit():
    model, inputs = decoder().bfloat16(), prompt(1, 5)
    dispatched = torch_cleave.dispatch(model, max_length=64, **PINS)
    found, expected = (each.generate(**inputs, max_new_tokens=30, **DETAILS) for each in (dispatched, model))
    assert_close(found.logits, expected.logits, rtol=0, atol=0)
    # Regrouping the heads changes three sums in 100,000, which only a real model would show.
    assert "aten::unflatten" not in torch_cleave.plan_of(dispatched).to_json()


def test_a_prompt_goes_whole_if_its_tokens_see_later_ones():
    model = decoder(is_causal=False, max_position_embeddings=160)
    dispatched = torch_cleave.dispatch(model, devices=["sim:0"])
    assert_generates_alike(dispatched, model, prompt(1, 150), max_new_tokens=2)


def test_the_models_generation_config_counts():
    model = decoder()
    model.generation_config.update(num_beams=2, num_return_sequences=2, max_new_tokens=10)
    dispatched = torch_cleave.dispatch(model, devices=["sim:0"], max_length=16)
    assert torch_cleave.plan_of(dispatched).limits["max_batch"] == 2
    assert_generates_alike(dispatched.to("sim:0"), model, prompt(1, 6))
    with pytest.raises(torch_cleave.Error, match="needs 17 tokens"):
        dispatched.generate(**prompt(1, 7))


def test_a_sliding_window_bounds_the_cache():
    model = decoder("mistral", sliding_window=8)
    dispatched = torch_cleave.dispatch(model, max_length=20, **PINS)
    output = assert_generates_alike(dispatched, model, prompt(1, 4), max_new_tokens=16)
    assert output.past_key_values.layers[0].keys.shape[2] == 7
    assert_within_plan(dispatched)


def test_a_cache_that_is_written_in_place_stays_on_its_devices_too():
    config = transformers.MambaConfig(
        vocab_size=64, hidden_size=8, state_size=2, num_hidden_layers=1, eos_token_id=None
    )
    model = transformers.MambaForCausalLM(config).eval()
    dispatched = torch_cleave.dispatch(model, max_batch=2, max_length=8, devices=["sim:0"])
    assert_generates_alike(dispatched, model, prompt(1, 4), max_new_tokens=4, num_beams=2)
    assert torch_cleave.plan_of(dispatched).devices[0]["cache_bytes"] > 0


def test_an_encoder_decoder_keeps_both_its_caches_on_the_devices():
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    pin = {"encoder.block": "sim:0", "decoder.block": "sim:1"}
    dispatched = torch_cleave.dispatch(model, max_batch=2, max_length=16, devices=["sim:0", "sim:1"], pin=pin)
    cache = assert_generates_alike(
        dispatched, model, prompt(2, 16), max_new_tokens=15, min_new_tokens=15
    ).past_key_values
    assert {str(each.layers[0].keys.device) for each in (cache.self_attention_cache, cache.cross_attention_cache)} == {
        "sim:1"
    }
    assert_within_plan(dispatched)


class Meeting:
    """A streamer at which threads wait for each other after their first token, so that their caches exist at once."""

    def __init__(self, barrier):
        self.barrier, self.tokens = barrier, []

    def put(self, tokens):
        self.tokens.append(tokens)
        if len(self.tokens) == 2:
            self.barrier.wait(60)

    def end(self):
        pass


def test_threads_have_their_own_caches_and_nothing_stays_behind():
    model = decoder()
    dispatched = torch_cleave.dispatch(model, max_length=32, in_flight=2, **PINS)
    held = [torch_cleave.sim.allocated_bytes(index) for index in range(2)]
    prompts, barrier = [prompt(1, length) for length in (3, 9, 16, 5)], threading.Barrier(2)

    def generate(inputs, **options):
        return dispatched.generate(**inputs, max_new_tokens=16, **options)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda each: generate(each, streamer=Meeting(barrier)), prompts))
        # One of these threads captures a graph while the others generate.
        found += pool.map(
            lambda at: generate(prompts[at], output_hidden_states=at == 1, return_dict_in_generate=True).sequences,
            range(4),
        )
    assert_close(found, [model.generate(**each, max_new_tokens=16) for each in prompts] * 2)
    gc.collect()
    assert [torch_cleave.sim.allocated_bytes(index) for index in range(2)] == held


def test_a_text_encoder_needs_no_example_and_auto_finds_the_devices():
    config = transformers.BertConfig(**SMALL, num_attention_heads=4, max_position_embeddings=40)
    model, inputs = transformers.BertModel(config).eval(), prompt(1, 40)
    dispatched = torch_cleave.dispatch(model, devices="auto")
    assert torch_cleave.plan_of(dispatched).limits == {"max_batch": 1, "max_length": 40}
    assert_close(dict(dispatched(**inputs)), dict(model(**inputs)), rtol=1e-3, atol=1e-3)
