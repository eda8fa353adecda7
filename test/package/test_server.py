"""The server in examples/, on the loopback interface."""

import concurrent.futures
import contextlib
import http.client
import json
import shutil
import signal
import time
import urllib.parse

import pytest
import torch
import torch_cleave
import torchscript
from serving import Running
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.skipif(shutil.which("serve") is None, reason="the server needs cpp-httplib")
INFER = "/v2/models/model/infer"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(10, 4), nn.Linear(4, 4)

    def forward(self, x, ids):
        y = self.table(ids) + x
        for _ in range(int(x.sum() == 1234) * 200_000):  # A way to make a request slow.
            y = y.clone()
        return self.out(y), y > 0


class Plain(Model):
    def forward(self, x, ids):
        return self.out(self.table(ids) + x)


class Namesakes(Model):
    def forward(self, x, ids):
        y = self.table(ids) + x
        return x if len(x) == 1 else None, {"y": self.out(y)}, {"y": y}, x + 1


class Numbers(Model):
    def forward(self, x, ids):
        return self.out(self.table(ids)) / x.sum().sub(1), float(x.max()), len(x), len(x) > 1


class Rows(Model):
    def forward(self, x, ids):
        best: list[int] = (self.out(self.table(ids)) * 0 + x).argmax(1).tolist()
        return best, x.unbind()


class Server(Running):
    def __init__(self, folder, *options, kind=Model, inputs=("--input=FP32:-1x4", "--input=INT64:-1")):
        torch.manual_seed(0)
        self.model = kind().requires_grad_(False)
        example, pin = (torch.ones(8, 4), torch.ones(8, dtype=torch.long)), {"table": "sim:0", "out": "sim:1"}
        module = torchscript.script(self.model)
        torch_cleave.save(
            module, folder / "split.pt", torch_cleave.plan(module, example, devices=list(pin.values()), pin=pin)
        )
        super().__init__(folder / "split.pt", *inputs, *options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--max-body=20KiB") as running:
        yield running


def request(x=((1, 2, 3, 4.5),), ids=(1,), **changes):
    first = {"name": "x", "datatype": "FP32", "shape": [len(x), 4], "data": x} | changes
    return {"inputs": [first, {"name": "ids", "datatype": "INT64", "shape": [len(ids)], "data": ids}]}


def test_a_device_that_fails_for_good_ends_the_server(tmp_path, monkeypatch):
    monkeypatch.setenv("CLEAVE_SIM_MODE", "cuda")
    with Server(tmp_path) as server:
        assert server.ask(INFER, request())[0] == 200
        probe = http.client.HTTPConnection(server.address, timeout=120)
        probe.connect()
        status, answer, _ = server.ask(INFER, request(ids=(99,)))
        assert status == 503 and "sim:0 has failed for good" in answer["error"]
        with contextlib.suppress(ConnectionError):  # It may have stopped listening already.
            probe.request("GET", "/v2/health/ready")
            assert probe.getresponse().status == 503
        probe.close()
        assert server.process.wait(timeout=120) == 1


def test_health_and_metadata(server):
    assert server.address.startswith("127.0.0.1:")
    assert [server.ask(path)[0] for path in ["/v2/health/live", "/v2/health/ready", "/v2/models/model/ready"]] == [
        200
    ] * 3
    assert server.ask("/v2")[1]["extensions"] == ["binary_tensor_data"]
    metadata = server.ask("/v2/models/model/versions/1")[1]
    assert metadata["inputs"][1] == {"name": "ids", "datatype": "INT64", "shape": [-1]}
    assert [(each["name"], each["datatype"]) for each in metadata["outputs"]] == [
        ("output__0", "FP32"),
        ("output__1", "BOOL"),
    ]
    assert [server.ask(path)[0] for path in ["/v2/models/other", "/v2/models/model/versions/2", "/"]] == [404] * 3


def test_concurrent_clients_each_get_their_own_answer(server):
    def check(number):
        x, ids = torch.randn(1 + number % 5, 4), torch.full([1 + number % 5], number % 10)
        status, answer, _ = server.ask(INFER, request(x.tolist(), ids.tolist()) | {"id": str(number)})
        assert (status, answer["id"]) == (200, str(number))
        assert_close(
            [torch.tensor(each["data"]).view(each["shape"]) for each in answer["outputs"]], server.model(x, ids)
        )

    with concurrent.futures.ThreadPoolExecutor(64) as pool:
        list(pool.map(check, range(500)))


def test_an_output_keeps_its_name_beside_a_namesake_and_a_none(tmp_path):
    x, ids = torch.randn(2, 4), torch.tensor([1, 2])
    with Server(tmp_path, kind=Namesakes) as server:
        outputs = server.ask(INFER, request(x.tolist(), ids.tolist()))[1]["outputs"]
    _, first, second, last = server.model(x, ids)
    expected = {"y": first["y"], "output__2": second["y"], "output__3": last}
    assert_close({each["name"]: torch.tensor(each["data"]).view(2, 4) for each in outputs}, expected)


def test_numbers_are_served_and_infinity_is_never_written_as_null(tmp_path):
    with Server(tmp_path, "--timeout=0.5", kind=Numbers) as server:
        outputs = server.ask(INFER, request())[1]["outputs"]
        assert [(each["datatype"], each["data"]) for each in outputs[1:]] == [
            ("FP64", [4.5]),
            ("INT64", [1]),
            ("BOOL", [False]),
        ]
        status, answer, _ = server.ask(INFER, request([[1, 0, 0, 0]]))
        assert status == 400 and "output__0 has NaN or an infinity" in answer["error"]


def test_results_that_grow_with_the_batch_are_all_served(tmp_path):
    rows = [[1, 0, 0, 0], [0, 0, 1, 0]]
    with Server(tmp_path, kind=Rows) as server:
        outputs = server.ask(INFER, request(rows, [1, 2]))[1]["outputs"]
    assert [each["data"] for each in outputs] == [[0, 2], *rows]


def test_an_upload_that_never_ends_does_not_keep_the_server_from_ending(tmp_path):
    with (
        Server(tmp_path, "--timeout=0.5") as server,
        contextlib.closing(http.client.HTTPConnection(server.address)) as client,
    ):
        client.request("POST", INFER, b"{", {"Content-Length": "10000"})
        assert server.ask("/v2")[0] == 200
        server.process.send_signal(signal.SIGTERM)
        for _ in range(600):
            if server.process.poll() is not None:
                break
            with contextlib.suppress(OSError):
                client.send(b" ")
            time.sleep(0.1)
        assert server.process.poll() == 0


def test_binary_tensors_in_and_out(server):
    x = torch.randn(2, 4)
    head = request(x.tolist(), [1, 2], parameters={"binary_data_size": 32}, data=None)
    text = json.dumps(head | {"outputs": [{"name": "output__0", "parameters": {"binary_data": True}}]}).encode()
    body, headers = text + bytes(x.view(torch.uint8).flatten().tolist()), {"Inference-Header-Content-Length": len(text)}
    status, answer, binary = server.ask(INFER, body, headers)
    assert (status, answer["outputs"][0]["parameters"]) == (200, {"binary_data_size": 32})
    assert_close(
        torch.frombuffer(bytearray(binary), dtype=torch.float32).view(2, 4), server.model(x, torch.tensor([1, 2]))[0]
    )
    assert [server.ask(INFER, wrong, headers)[0] for wrong in (body[:-1], body + b"!", text[:-1])] == [400] * 3


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("{", 400, "JSON object"),
        (b'{"id": "\xff"}', 400, "JSON object"),
        (request(data=[1, 2, 3, float("nan")]), 400, "JSON has no NaN"),
        (request(data=[1, 2, 3, 1e39]), 400, "out of range"),
        ('{"id": 1}', 400, "id is a string"),
        ('{"inputs": ' + "[" * 9000 + "]" * 9000 + "}", 400, "nested too deeply"),
        ({"inputs": 3}, 400, "no list of inputs"),
        ({"inputs": request()["inputs"][:1]}, 400, "lacks the input ids"),
        ({"inputs": request()["inputs"] * 2}, 400, "twice"),
        (request(name="y"), 400, "no input 'y'"),
        (request(datatype="FP64"), 400, "datatype FP32"),
        (request(shape=[1, 5]), 400, "shape [-1,4]"),
        (request(shape=[-1, 4]), 400, "shape [-1,4]"),
        (request(shape=[2**31 - 1, 4]), 400, "does not match its shape"),
        (request(data=[1, 2, 3, "4"]), 400, "no FP32"),
        (request([[1, 2, 3, 4]] * 9, [1] * 9), 400, "larger than the plan holds, which is [[[8,4],[8]]]"),
        (request() | {"parameters": {"timeout": "soon"}}, 400, "microseconds"),
        (request([[1234, 0, 0, 0]]) | {"parameters": {"timeout": 1}}, 504, "timeout has passed"),
        (request(ids=[1.5]), 400, "no INT64"),
        (request(ids=[10]), 400, "index out of range"),
        (request() | {"outputs": [{"name": "nothing"}]}, 400, "no output 'nothing'"),
        (" " * 30_000, 413, "more than 20480 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_request_gets_its_cause_and_harms_no_other(server, body, status, cause):
    refusal = server.ask(INFER, body)
    assert refusal[0] == status and cause in refusal[1]["error"]
    assert server.ask(INFER, request())[0] == 200


def test_a_full_queue_refuses_and_sigterm_lets_what_was_taken_end(tmp_path):
    with Server(tmp_path, "--in-flight=1", "--max-queue=0") as server, concurrent.futures.ThreadPoolExecutor(1) as pool:

        def slow_request():
            while (status := server.ask(INFER, request([[1234, 0, 0, 0]]))[0]) == 429:
                pass
            return status

        slow = pool.submit(slow_request)
        while server.ask(INFER, "{}")[0] != 429:
            assert not slow.done()
            time.sleep(0.02)
        server.process.send_signal(signal.SIGTERM)
        assert (slow.result(), server.process.wait(120)) == (200, 0)


def test_tritons_own_client_gets_right_answers(server):
    import tritonclient.http as triton

    client, x, ids = triton.InferenceServerClient(server.address), torch.randn(3, 4), torch.tensor([3, 1, 4])
    assert client.is_server_ready() and client.is_model_ready("model")
    for binary in (True, False):
        inputs = [triton.InferInput("x", [3, 4], "FP32"), triton.InferInput("ids", [3], "INT64")]
        for each, tensor in zip(inputs, (x, ids), strict=True):
            each.set_data_from_numpy(tensor.numpy(), binary)
        outputs = [triton.InferRequestedOutput(f"output__{i}", binary) for i in range(2)]
        result = client.infer("model", inputs, outputs=outputs)
        assert_close([torch.tensor(result.as_numpy(each.name())) for each in outputs], server.model(x, ids))


def test_it_takes_its_inputs_from_the_plan_batches_and_tells_prometheus(tmp_path):
    name = 'a "b" \\c'
    with Server(tmp_path, "--max-delay=0.02", f"--name={name}", kind=Plain, inputs=()) as server:
        path = f"/v2/models/{urllib.parse.quote(name)}"
        metadata = server.ask(path)[1]
        assert [(each["name"], each["datatype"]) for each in metadata["inputs"]] == [("x", "FP32"), ("ids", "INT64")]
        assert metadata["parameters"] == {"max_batch": 8, "max_shapes": [[[8, 4], [8]]]}

        def check(number):
            x, ids = torch.randn(1, 4), torch.tensor([number % 11])
            status, answer, _ = server.ask(path + "/infer", request(x.tolist(), ids.tolist()))
            assert status == (400 if ids == 10 else 200)
            if status == 200:
                assert_close(torch.tensor([answer["outputs"][0]["data"]]), server.model(x, ids))

        with concurrent.futures.ThreadPoolExecutor(32) as pool:
            list(pool.map(check, range(440)))
        metrics = server.metrics()
    assert [metrics["cleave_requests_total", name, "infer", status] for status in ("200", "400")] == [400, 40]
    assert (
        metrics["cleave_request_seconds_count", name] == metrics["cleave_request_seconds_bucket", name, "+Inf"] == 400
    )
    assert metrics["cleave_batch_rows_bucket", name, "8"] == metrics["cleave_batch_rows_count", name]
    assert metrics["cleave_batch_rows_sum", name] >= 448
    assert metrics["cleave_queued_requests", name] == metrics["cleave_batches_in_flight", name] == 0
    for device in ("sim:0", "sim:1"):
        assert (
            0
            < metrics["cleave_device_used_bytes", name, device]
            <= metrics["cleave_device_planned_bytes", name, device]
        )
        assert metrics["cleave_device_busy_seconds_total", name, device] > 0
