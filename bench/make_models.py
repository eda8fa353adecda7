"""Saves the 15 architectures that the benchmarks use, as 39 TorchScript files with their examples.

usage: ./dev exec python bench/make_models.py FOLDER [NAME...]

Each model becomes NAME.FORM.pt, for each of the forms script, trace and frozen that it allows. Its arguments go into
NAME.inputs.pt. The weights come from a fixed seed, so no network is needed. All the files together take about 5 GB.

check_pruning.py and grouping.py need the eager models, and take this file as their ZOO.py.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchscript
import torchvision
import transformers
from torch import Tensor, nn

VISION = (
    "resnet18",
    "resnet50",
    "googlenet",
    "densenet121",
    "mobilenet_v3_large",
    "efficientnet_b0",
    "vit_b_16",
    "swin_t",
)


class Subject(NamedTuple):
    """A model to measure, the arguments of one call, and the forms in which the model can be saved."""

    model: nn.Module
    example: tuple[Any, ...]
    forms: tuple[str, ...] = ("script", "trace", "frozen")


def prepare_weights(model: nn.Module, trunk: nn.Module, images: Tensor) -> None:
    """Makes an untrained vision model give results other than zero, on which a wrong split would pass.

    torchvision starts some classifiers at zero, so those get random weights. Batch norms start with statistics under
    which the activations die out, so those in `trunk` take the statistics of `images`.
    """
    for each in model.modules():
        if isinstance(each, nn.Linear) and each.weight.count_nonzero() == 0:
            each.weight.normal_(std=0.02)
        elif isinstance(each, nn.BatchNorm2d):
            each.momentum = 1.0  # One batch then replaces the running statistics.
    trunk.train()
    trunk(images)


def make_classifier(name: str) -> Subject:
    if name == "googlenet":
        model = torchvision.models.googlenet(aux_logits=False, init_weights=True)
    else:
        model = torchvision.models.get_model(name)
    prepare_weights(model, trunk=model, images=torch.randn(4, 3, 224, 224))
    return Subject(model, (torch.randn(1, 3, 224, 224),))


def make_ssdlite() -> Subject:
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    prepare_weights(model, trunk=model.backbone, images=2 * torch.rand(4, 3, 320, 320) - 1)
    images = [torch.rand(3, 320, 320)]
    return Subject(model, (images,), forms=("script",))


class Dlrm(nn.Module):
    """A recommender whose weights are nearly all in six embedding tables, from 300 to 200,000 rows."""

    def __init__(self) -> None:
        super().__init__()
        width = 64
        self.tables = nn.ModuleList()
        for rows in (200_000, 90_000, 50_000, 20_000, 5_000, 300):
            self.tables.append(nn.EmbeddingBag(rows, width, mode="sum"))
        vectors = 1 + len(self.tables)
        self.bottom = nn.Sequential(nn.Linear(13, 256), nn.ReLU(), nn.Linear(256, width), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(width + vectors * vectors, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        vectors = [self.bottom(dense)]
        for at, bag in enumerate(self.tables):
            vectors.append(bag(ids[at]))
        matrix = torch.stack(vectors, 1)
        products = torch.bmm(matrix, matrix.transpose(1, 2))
        interactions = products.flatten(1)
        score: Tensor = self.top(torch.cat([vectors[0], interactions], 1))
        return score


def make_dlrm() -> Subject:
    model = Dlrm()
    dense = torch.randn(32, 13)
    ids = torch.randint(300, (6, 32, 4))  # Table, row of the batch, member of the bag.
    return Subject(model, (dense, ids))


class LstmTagger(nn.Module):
    """Scores 40 tags for each token, with two bidirectional LSTMs."""

    def __init__(self) -> None:
        super().__init__()
        bidirectional = partial(nn.LSTM, bidirectional=True, batch_first=True)
        self.embedding = nn.Embedding(8000, 256)
        self.lower = bidirectional(256, 384)
        self.upper = bidirectional(2 * 384, 256)
        self.head = nn.Linear(2 * 256, 40)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.embedding(tokens)
        states = self.lower(states)[0]
        states = self.upper(states)[0]
        scores: Tensor = self.head(states)
        return scores


def make_lstm() -> Subject:
    model = LstmTagger()
    return Subject(model, (torch.randint(8000, (4, 48)),))


class Traceable(nn.Module):
    """Gives a model of transformers what tracing needs: arguments by position, and one tensor as its result."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *tokens: Tensor) -> Tensor:
        keywords = {"input_ids": tokens[0]}
        if len(tokens) > 1:
            keywords["decoder_input_ids"] = tokens[1]
        first: Tensor = self.model(**keywords)[0]
        return first


def make_transformer(class_name: str, **settings: int) -> Subject:
    """`settings` are those that differ from the defaults of the class's config."""
    architecture = getattr(transformers, class_name)
    config = architecture.config_class(use_cache=False, **settings)
    tokens = [torch.randint(1000, (1, 32))]
    if config.is_encoder_decoder:
        tokens.append(torch.randint(1000, (1, 32)))
    return Subject(Traceable(architecture(config)), tuple(tokens), forms=("trace", "frozen"))


ZOO: dict[str, Callable[[], Subject]] = {name: partial(make_classifier, name) for name in VISION}
ZOO["ssdlite"] = make_ssdlite
ZOO["dlrm"] = make_dlrm
ZOO["lstm"] = make_lstm
ZOO["bert"] = partial(make_transformer, "BertModel")
ZOO["gpt2"] = partial(make_transformer, "GPT2LMHeadModel")
ZOO["t5"] = partial(make_transformer, "T5ForConditionalGeneration", decoder_start_token_id=0)
ZOO["llama"] = partial(
    make_transformer,
    "LlamaForCausalLM",
    vocab_size=8000,
    num_hidden_layers=8,
    num_attention_heads=8,
    hidden_size=512,
    intermediate_size=1376,
)


def in_form(subject: Subject, form: str) -> Any:
    if form == "script":
        return torchscript.script(subject.model)
    traced = torchscript.trace(subject.model, subject.example, check_trace=False)
    return torchscript.freeze(traced) if form == "frozen" else traced


@torch.no_grad()
def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    folder, names = Path(sys.argv[1]), sys.argv[2:] or list(ZOO)
    for name in names:
        if name not in ZOO:
            sys.exit(f"there is no model named {name}; choose from {', '.join(ZOO)}")
    warnings.simplefilter("ignore")
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        torch.manual_seed(0)
        subject = ZOO[name]()
        subject.model.eval()
        torch.save(subject.example, folder / f"{name}.inputs.pt")
        for form in subject.forms:
            path = folder / f"{name}.{form}.pt"
            torchscript.save(in_form(subject, form), path)
            print(f"wrote {path}", flush=True)


if __name__ == "__main__":
    main()
