"""Real architectures at their real sizes, with seeded random weights, so that nothing is downloaded."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

TOKENS = 128


class Architecture(NamedTuple):
    kind: str  # The class in transformers.
    config: dict[str, Any]  # What differs from the class's defaults.
    keywords: tuple[str, ...]


SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}

MODELS = {
    "resnet-50": Architecture("ResNetModel", {}, ("pixel_values",)),
    "vit-base": Architecture("ViTModel", {}, ("pixel_values",)),
    "bert-base": Architecture("BertModel", {}, ("input_ids",)),
    "gpt2": Architecture("GPT2LMHeadModel", {}, ("input_ids",)),
    "t5-small": Architecture("T5ForConditionalGeneration", {}, ("input_ids", "decoder_input_ids")),
    "smollm2-135m": Architecture("LlamaForCausalLM", SMOLLM2, ("input_ids",)),
}


class FirstOutput(nn.Module):
    """Gives a model of transformers the plain tensors in and out that tracing needs."""

    def __init__(self, model: nn.Module, keywords: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(**dict(zip(self.keywords, inputs, strict=True)))[0]


def make(name: str, batch: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """The model, in evaluation mode, and its example."""
    import transformers  # It takes seconds, which the other steps need not wait.

    torch.manual_seed(0)
    kind, config, keywords = MODELS[name]
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(**config, use_cache=False))
    example = tuple(
        torch.randn(batch, 3, 224, 224) if keyword == "pixel_values" else torch.randint(1000, (batch, TOKENS))
        for keyword in keywords
    )
    return FirstOutput(model, keywords).eval(), example
