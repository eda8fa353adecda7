"""Compares fused models with their originals.

usage: ./dev exec python bench/check_fused.py zoo [NAME...]   each form of the models of make_models.py, at two shapes
       ./dev exec python bench/check_fused.py pretrained      the top classes of ResNet-50 and BERT, and BERT's packing
"""

import io
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch_cleave
import torchscript
import transformers
from make_models import ZOO, Subject, Traceable, in_form
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

TOLERANCE = 1e-4
INPUTS = 200


def at_batch(name: str, example: tuple[Any, ...], batch: int) -> tuple[Any, ...]:
    """Rows like the example's first, with other values."""
    if name == "ssdlite":
        return ([torch.rand(3, 280 + 20 * batch, 320) for _ in range(batch)],)
    dims = (0, 1) if name == "dlrm" else (0,) * len(example)
    rows = [torch.cat([each.narrow(dim, 0, 1)] * batch, dim) for each, dim in zip(example, dims, strict=True)]
    return tuple(
        torch.randn_like(each) if each.is_floating_point() else torch.randint_like(each, int(each.max()))
        for each in rows
    )


def reloaded(module: Any) -> Any:
    file = io.BytesIO()
    torchscript.save(module, file)
    return torchscript.load(io.BytesIO(file.getvalue()))


def difference(expected: Any, actual: Any) -> float:
    """The largest over the results, each as a share of its largest value."""
    pairs = [(a, b) for a, b in zip(tree_leaves(expected), tree_leaves(actual), strict=True) if isinstance(a, Tensor)]
    assert all(a.stride() == b.stride() for a, b in pairs), "the strides differ"
    return max(float((a - b).abs().max() / a.abs().max()) for a, b in pairs if a.numel())


def difference_of_detections(expected: Any, actual: Any) -> float:
    """An untrained detector's scores nearly tie, so that rounding reorders them. Each is compared with its nearest."""
    largest = 0.0
    for images in zip(expected[1], actual[1], strict=True):
        wanted, got = (torch.column_stack([each["boxes"], each["labels"], each["scores"]]) for each in images)
        distances = ((wanted[:, None] - got[None]).abs() / wanted.abs().amax(0)).amax(2)
        largest = max(largest, float(distances.amin(0).max()), float(distances.amin(1).max()))
    return largest


def check_form(name: str, subject: Subject, form: str) -> float:
    if form == "exported":
        calls = [at_batch(name, subject.example, batch) for batch in (2, 3)]
        sizes = torch.export.ShapesCollection()
        for at, tensor in enumerate(calls[0]):
            sizes[tensor] = {int(name == "dlrm" and at == 1): torch.export.Dim.AUTO}
        shapes = sizes.dynamic_shapes(subject.model, calls[0])
        original, source = subject.model, torch.export.export(subject.model, calls[0], dynamic_shapes=shapes)
    else:
        is_text = isinstance(subject.model, Traceable)  # Tracing fixes the batch of such a model, but not its length.
        other = tuple(each[:, :19] for each in subject.example) if is_text else at_batch(name, subject.example, 2)
        calls = [subject.example, other]
        original = source = in_form(subject, form)
    fused = reloaded(torch_cleave.fuse(source, calls[0]))
    compare = difference_of_detections if name == "ssdlite" else difference
    differences = [compare(original(*call), fused(*call)) for call in calls]
    groups = len(torch_cleave.groups_of(fused))
    print(f"| {name} | {form} | {groups} |", " | ".join(f"{each:.1e}" for each in differences), "|", flush=True)
    return max(differences)


def check_zoo(names: Sequence[str]) -> bool:
    print("| model | form | groups | difference | at another shape |")
    differences = []
    for name in names or ZOO:
        torch.manual_seed(0)
        subject = ZOO[name]()
        subject.model.eval()
        forms = subject.forms if name == "ssdlite" else (*subject.forms, "exported")  # It branches on its data.
        differences += [check_form(name, subject, form) for form in forms]
    print(f"{sum(each <= TOLERANCE for each in differences)} of {len(differences)} are within {TOLERANCE}")
    return max(differences) <= TOLERANCE


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images).logits
        return logits


def compare_classes(name: str, model: torch.nn.Module, inputs: Tensor) -> bool:
    batches = inputs.split(8)
    original = torchscript.trace(model.eval(), batches[0], check_trace=False)
    fused = reloaded(torch_cleave.fuse(original, batches[0]))
    seconds = []
    for _ in range(4):  # The first call packs the weights, and the executor optimises in the second.
        start = time.perf_counter()
        fused(batches[0])
        seconds.append(time.perf_counter() - start)
    expected, actual = (torch.cat([each(batch) for batch in batches]) for each in (original, fused))
    same = int((expected.argmax(-1) == actual.argmax(-1)).view(len(inputs), -1).all(1).sum())
    classes = len(expected.argmax(-1).unique())
    print(
        f"{name}: the same top classes for {same} of {len(inputs)} inputs ({classes} classes), "
        f"difference {difference(expected, actual):.1e}; the first call takes {seconds[0] - seconds[-1]:.2f} s longer"
    )
    return same == len(inputs)


def check_pretrained() -> bool:
    torch.manual_seed(0)
    # Noise at several scales, so that the images fall into many classes.
    scales = [F.interpolate(torch.randn(INPUTS, 3, side, side), 224, mode="bicubic") for side in (3, 9, 28, 75)]
    images = sum((torch.rand(INPUTS, 1, 1, 1) * each for each in scales), torch.zeros(()))
    bert = Traceable(transformers.AutoModelForMaskedLM.from_pretrained("google-bert/bert-base-uncased"))
    resnet_agrees = compare_classes("ResNet-50", Classifier(), images)
    return compare_classes("BERT-base", bert, torch.randint(2000, 10000, (INPUTS, 16))) and resnet_agrees


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    match sys.argv[1:]:
        case ["zoo", *names]:
            sys.exit(not check_zoo(names))
        case ["pretrained"]:
            sys.exit(not check_pretrained())
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
