"""Batches, deadlines and cancellation from Python. The oracle is the model, on each request alone."""

import asyncio
import concurrent.futures
import contextlib

import pytest
import torch
import torch_cleave
import torch_cleave.sim
import torchscript
from torch import nn
from torch.testing import assert_close


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, scale: float = 1.0):
        return {"y": self.second(self.first(x).relu()) * scale}


class Encoder(nn.Module):
    """A BERT with its mask, and the mean of its tokens."""

    def __init__(self):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        self.bert = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes))

    def forward(self, input_ids, attention_mask):
        states = self.bert(input_ids=input_ids, attention_mask=attention_mask)[0]
        return (states * attention_mask.unsqueeze(-1)).sum(1) / attention_mask.sum(1, keepdim=True)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.attention(self.lstm(x)[0])


def images():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(36, 2)
    )


def tokens(rows):
    return torch.randint(50, (rows, 7)), (torch.arange(7) < torch.randint(1, 8, (rows, 1))).long()


MODELS = {
    "images": (images, lambda rows: (torch.randn(rows, 3, 8, 8),)),
    "tagger": (Tagger, lambda rows: (torch.randn(rows, 5, 8),)),
    "encoder": (Encoder, tokens),
}


@contextlib.contextmanager
def slow_link():
    """Each request then takes long enough for others to queue up behind it."""
    torch_cleave.sim.set_link(1e12, latency=0.05)
    try:
        yield
    finally:
        torch_cleave.sim.set_link(None)


def split_of_scaled(rows=8):
    model = Scaled()
    pin = {"first": "sim:0", "second": "sim:1"}
    return model, torch_cleave.split(
        torchscript.script(model), torch.randn(rows, 8), devices=["sim:0", "sim:1"], pin=pin
    )


@pytest.mark.parametrize(
    ("name", "form"),
    [
        (name, form)
        for name in MODELS
        for form in ("scripted", "traced", "exported", "fused")
        if name == "images" or form != "scripted"
    ],
)
def test_real_layers_are_proved_to_treat_rows_apart_and_are_batched(name, form):
    make, inputs = MODELS[name]
    model, example = make().eval(), inputs(8)
    if form == "exported":
        source = torch.export.export(
            model, example, dynamic_shapes=[{0: torch.export.Dim("rows", min=1)}] * len(example)
        )
    else:
        source = (
            torchscript.script(model) if form == "scripted" else torchscript.trace(model, example, check_trace=False)
        )
    split = torch_cleave.split(source, example, devices=["cpu"] if form == "fused" else ["sim:0"], fuse=form == "fused")
    requests = [inputs(1 + number % 2) for number in range(64)]
    with torch_cleave.Pipeline(split, max_batch=8, max_delay=0.05) as pipeline:
        futures = [pipeline.submit(request) for request in requests]
    assert_close(
        [future.result() for future in futures], [model(*request) for request in requests], rtol=1e-4, atol=1e-4
    )
    assert 2 < max(pipeline.queue_counters().batches) <= 8


def test_a_model_that_may_mix_rows_is_refused_unless_the_user_vouches_for_it():
    class Twice(nn.Module):
        def forward(self, x):
            return x.flip(0).flip(0) + 1

    split = torch_cleave.split(torchscript.script(nn.Sequential(Twice())), torch.randn(8, 2), devices=["sim:0"])
    with pytest.raises(torch_cleave.Error, match=r"(?s)aten::flip.*rows_are_independent"):
        torch_cleave.Pipeline(split, max_batch=8)
    with torch_cleave.Pipeline(split, max_batch=0) as unbatched:
        assert unbatched.max_batch == 1
    requests = torch.randn(9, 1, 2)
    with slow_link(), torch_cleave.Pipeline(split, in_flight=1, max_batch=8, rows_are_independent=True) as pipeline:
        futures = [pipeline.submit(x) for x in requests]
    assert_close(torch.stack([future.result() for future in futures]), requests + 1)
    assert max(pipeline.queue_counters().batches) > 1


def test_a_check_of_the_number_of_rows_holds_for_each_request_by_itself():
    class Pairs(nn.Module):
        def forward(self, x):
            assert x.size(0) > 1, "too few"
            return x + 1

    split = torch_cleave.split(torchscript.script(Pairs()), torch.randn(8, 2), devices=["sim:0"])
    for options in ({"max_batch": 8, "in_flight": 1}, {"micro_batches": 2}):
        with slow_link(), torch_cleave.Pipeline(split, **options) as pipeline:
            futures = {rows: [pipeline.submit(torch.zeros(rows, 2)) for _ in range(3)] for rows in (2, 1)}
        assert all("too few" in str(future.exception()) for future in futures[1])
        assert_close([future.result() for future in futures[2]], [torch.ones(2, 2)] * 3)


def test_a_tensor_that_was_shared_in_one_request_may_be_the_batch_in_the_next():
    class Sum(nn.Module):
        def forward(self, x, other):
            return x + other

    split = torch_cleave.split(torchscript.script(Sum()), (torch.ones(8, 4), torch.ones(1, 4)), devices=["sim:0"])
    with torch_cleave.Pipeline(split, micro_batches=2) as pipeline:
        for x, other in (torch.randn(2, 1, 4), torch.randn(2, 4, 4)):
            assert_close(pipeline.submit(x, other).result(), x + other)


def test_arguments_go_by_position_or_by_keyword_and_only_equal_numbers_join():
    (model, split), x = split_of_scaled(), torch.randn(1, 8)
    with slow_link(), torch_cleave.Pipeline(split, in_flight=1, max_batch=8) as pipeline:
        futures = [
            pipeline.submit(x),
            pipeline.submit(x, 2.0),
            pipeline.submit(x, scale=3.0),
            pipeline.submit(scale=2.0, x=x),
        ]
        futures += [pipeline.submit({"x": x, "scale": 3.0}), pipeline.submit(inputs=(x, 2.0))]
        for wrong in ({"x": x}, {"y": 1}):
            with pytest.raises(torch_cleave.Error, match="it takes: x, scale"):
                pipeline.submit(x, **wrong)
    assert_close([future.result() for future in futures], [model(x, scale) for scale in (1, 2, 3, 2, 3, 2)])


def test_futures_can_be_refused_cancelled_expired_and_waited_for():
    (model, split), x = split_of_scaled(), torch.randn(1, 8)
    with slow_link(), torch_cleave.Pipeline(split, in_flight=1, max_batch=2) as pipeline:
        kept, cancelled, late = pipeline.submit(x), pipeline.submit(x), pipeline.submit(x, deadline=1e-3)
        assert cancelled.cancel()
        assert None in [pipeline.try_submit(x) for _ in range(40)]
        assert not concurrent.futures.wait([kept, cancelled, late], timeout=120).not_done
    assert_close(kept.result(), model(x))
    assert cancelled.cancelled() and isinstance(late.exception(), TimeoutError)


def test_a_request_that_changes_state_cannot_be_cancelled_once_it_is_taken():
    model, x = nn.BatchNorm1d(8), torch.randn(4, 8)
    split = torch_cleave.split(torchscript.script(model), x, devices=["sim:0"])
    with slow_link(), torch_cleave.Pipeline(split) as pipeline:
        future = pipeline.submit(x)
        assert not future.cancel()
    assert_close(future.result(), model(x))


def test_a_coroutine_awaits_a_request_and_its_timeout_cancels_it():
    (model, split), x = split_of_scaled(), torch.randn(1, 8)

    async def ask(pipeline):
        assert_close(await pipeline.submit(x), model(x))
        with slow_link(), pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(future := pipeline.submit(x), 1e-3)
        await asyncio.sleep(0)
        return future

    with torch_cleave.Pipeline(split) as pipeline:
        assert asyncio.run(ask(pipeline)).cancelled()
