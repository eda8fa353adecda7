"""The example server on a saved decoder. The oracle is the model's own `generate`."""

import concurrent.futures
import http.client
import json
import shutil
import time

import pytest
import torch
import torch_cleave
import torch_cleave.sim
from serving import Running

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(shutil.which("serve") is None, reason="the server needs cpp-httplib")
GENERATE, LENGTH = "/v2/models/model/generate", 2000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.3, eos_token_id=None)
    model, path = transformers.LlamaForCausalLM(config).eval(), tmp_path_factory.mktemp("decoder") / "decoder.pt"
    pin = {"model.layers.0": "sim:0", "model.layers.1": "sim:1"}
    torch_cleave.save(
        torch_cleave.dispatch(model, devices=list(pin.values()), pin=pin, max_length=LENGTH, in_flight=2), path
    )
    with Running(path) as running:
        running.expected = lambda ids, count: model.generate(
            torch.tensor([ids]), max_new_tokens=count, do_sample=False
        )[0, len(ids) :].tolist()
        yield running


def start(server, route, body):
    connection = http.client.HTTPConnection(server.address, timeout=120)
    connection.request("POST", GENERATE + route, json.dumps(body))
    return connection


def test_sequences_at_once_each_get_their_own_tokens_whole_or_as_a_stream(server):
    prompts = [torch.randint(64, (length,)).tolist() for length in (1, 2, 5, 9, 30, 3)]

    def ask(number):
        body = {"id": str(number), "input_ids": prompts[number], "parameters": {"max_tokens": 12}}
        connection = start(server, "_stream" * (number % 2), body)
        text = connection.getresponse().read().decode()
        connection.close()
        events = [json.loads(each.removeprefix("data: ")) for each in text.split("\n\n") if each]
        assert len(events) == (12 if number % 2 else 1) and {each["id"] for each in events} == {str(number)}
        return [token for each in events for token in each["output_ids"]]

    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(ask, range(len(prompts)))) == [server.expected(prompt, 12) for prompt in prompts]


def test_a_decoders_steps_are_shared_by_two_sets_of_the_hosts_cores(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=256, intermediate_size=768, num_hidden_layers=2, num_attention_heads=4
    )
    devices = [{"device": "cpu", "name": name, "cores": [core]} for core, name in enumerate("ab")]
    keys = {"devices": devices, "objective": "throughput"}
    torch_cleave.save(
        torch_cleave.dispatch(transformers.LlamaForCausalLM(config).eval(), max_length=16, **keys),
        tmp_path / "decoder.pt",
    )
    stages = torch_cleave.plan_of(torch_cleave.load(tmp_path / "decoder.pt")).stages
    steps = [each for each in stages if each["nodes"][0].startswith("decode:")]
    times = [sum(each["time"] for each in steps if each["device"] == name) for name in "ab"]
    assert min(times) > 0.7 * max(times)


def test_a_stop_token_ends_a_sequence(server):
    tokens = server.expected([3, 4], 9)
    answer = server.ask(GENERATE, {"input_ids": [3, 4], "max_tokens": 9, "stop_ids": [tokens[4]]})[1]
    assert answer["output_ids"] == tokens[: tokens.index(tokens[4]) + 1]


def test_a_client_that_leaves_frees_its_cache(server):
    before = server.metrics()
    connection = start(server, "_stream", {"input_ids": [1, 2], "max_tokens": LENGTH - 2})
    with connection.getresponse() as response:
        assert response.readline().startswith(b"data: ")
    connection.close()
    for _ in range(1200):
        if ("cleave_requests_total", "model", "generate_stream", "499") in (after := server.metrics()):
            break
        time.sleep(0.05)
    steps = "cleave_batch_rows_count", "model"
    assert after[steps] - before[steps] < LENGTH / 2
    for device in ("sim:0", "sim:1"):
        assert after["cleave_device_used_bytes", "model", device] == before["cleave_device_used_bytes", "model", device]


@pytest.mark.parametrize("route", ["", "_stream"])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"text_input": "hello"}, "takes input_ids"),
        ({"input_ids": [1], "parameters": {"temperature": 1}}, "no field 'temperature'"),
        ({"input_ids": [64]}, "from 0 to 63"),
        ({"input_ids": [-1]}, "from 0 to 63"),
        ({"input_ids": []}, f"from 1 to {LENGTH - 1} tokens"),
        ({"input_ids": [1] * LENGTH}, f"from 1 to {LENGTH - 1} tokens"),
        ({"input_ids": [1], "max_tokens": LENGTH}, f"max_tokens must be from 1 to {LENGTH - 1}"),
        ({"input_ids": [1], "parameters": 3}, "JSON object"),
    ],
)
def test_a_bad_request_gets_its_cause(server, route, body, cause):
    status, answer, _ = server.ask(GENERATE + route, body)
    assert status == 400 and cause in answer["error"]
