"""`dispatch` with a table that fits no device, and with activations that do not."""

import large_models
import torch
import torch_cleave
import transformers
from torch_cleave import sim


@torch.no_grad()
def test_a_decoder_with_a_sharded_table_generates_and_follows_its_weights():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=20_000, n_positions=32, n_embd=32, n_layer=1, n_head=2, pad_token_id=0)
    model, other = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))  # Its table takes 2.4 MiB.
    devices = [f"sim:{at}=1280KiB" for at in range(3)]
    dispatched = torch_cleave.dispatch(model, devices=devices, max_length=16)
    assert len(torch_cleave.plan_of(dispatched).cuts["shards"]) == 1
    sim.reset_peaks()
    prompt = torch.tensor([[5, 19_999, 9_000]])
    options = {"max_new_tokens": 6, "do_sample": False}
    assert torch.equal(dispatched.generate(prompt, **options), model.generate(prompt, **options))
    torch.testing.assert_close(dispatched(prompt).logits, model(prompt).logits)  # It is a graph that came later.
    assert max(map(sim.peak_bytes, range(3))) <= 1280 * 1024

    dispatched.load_state_dict(other.state_dict())
    for each in (dispatched, other):
        each.lm_head.weight.data[5] += 1
    torch.testing.assert_close(dispatched(prompt).logits, other(prompt).logits)
    for each in (dispatched, other):
        each.lm_head.weight.data.mul_(2)
    torch.testing.assert_close(dispatched(prompt).logits, other(prompt).logits)


@torch.no_grad()
def test_an_image_goes_in_tiles_also_in_a_later_graph():
    model, image = large_models.UNet(8, 1), torch.randn(1, 3, 256, 32)
    dispatched = torch_cleave.dispatch(model, image, devices=["sim:0=400KiB"])
    sim.reset_peaks()
    torch.testing.assert_close(dispatched(image), model(image))
    torch.testing.assert_close(
        dispatched(image[..., :16].repeat(2, 1, 1, 1)), model(image[..., :16].repeat(2, 1, 1, 1))
    )
    assert sim.peak_bytes(0) <= 400 * 1024
