"""Hands programs from torch.export to the library's importer: their JSON, and their own tensors."""

import collections
import contextlib
import io
import logging
import pickle
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast
from unittest import mock

import torch
from torch._export.serde import schema
from torch._export.serde import serialize as serde
from torch._subclasses import FakeTensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from torch_cleave._copies import WatchedParameter
from torch_cleave._ops import Error, call_long, first_line


class Modes(NamedTuple):
    """Training or eval: the model's mode, and by path that of each module whose mode the programs depend on."""

    training: bool
    required: dict[str, bool]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keeps the exporter from printing graphs and warnings. What goes wrong arrives as an exception."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


class Serialized(NamedTuple):
    """A program as the importer takes it: its JSON, its pickled example, and its own tensors by their paths."""

    text: bytes
    sample: bytes
    weights: dict[str, torch.Tensor]


def serialize(program: ExportedProgram, *, with_sample: bool = True) -> Serialized:
    weights = _weights(program)
    return Serialized(_to_json(program), _sample(program) if with_sample else b"", weights)


def import_programs(
    programs: Mapping[str, Serialized], modes: Modes | None = None, *, only_conditions: bool = False
) -> Any:
    """A compiled module with a method for each program. It holds the programs' weights, and no copy of them.

    With `only_conditions`, it holds none, and a method just raises if its program cannot take the arguments.
    """
    columns = [list(column) for column in zip(*programs.values(), strict=True)]
    return call_long("_import", list(programs), *columns, *(modes or (False, None)), only_conditions)


def _weights(program: ExportedProgram) -> dict[str, torch.Tensor]:
    weights: dict[str, torch.Tensor] = {}
    for path, weight in (*program.state_dict.items(), *program.constants.items()):
        if isinstance(weight, FakeTensor):
            empty = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device="meta")
            weights[path] = empty.requires_grad_(weight.requires_grad)
        elif type(weight) in (torch.Tensor, torch.nn.Parameter, WatchedParameter):
            weights[path] = weight
        else:
            raise Error(
                f"{path!r} is a {type(weight).__name__}, which Cleave cannot import\n"
                "  keep the model's weights and state in plain tensors"
            )
    return weights


def _classes_in(tree: Any) -> Iterator[Any]:
    if tree.type is not None:
        yield tree.context if tree.type is collections.namedtuple else tree.type
        for child in tree.children():
            yield from _classes_in(child)


def _missing_names(program: ExportedProgram) -> dict[Any, Any]:
    """Entries for PyTorch's table of the classes that it can write, which lacks most users' named tuples."""
    signatures = [call.signature for call in program.module_call_graph if call.signature is not None]
    entries, named_tuple = {}, cast(Any, collections.namedtuple)
    for kind in (kind for each in signatures for tree in (each.in_spec, each.out_spec) for kind in _classes_in(tree)):
        entry = pytree.SUPPORTED_SERIALIZED_TYPES.get(kind, pytree.SUPPORTED_SERIALIZED_TYPES[named_tuple])
        if entry.typ is not kind or entry.serialized_type_name == pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
            entries[kind] = entry._replace(typ=kind, serialized_type_name=f"{kind.__module__}.{kind.__qualname__}")
    return entries


def _to_json(program: ExportedProgram) -> bytes:
    """What torch.export.save writes as the program. Its own function for that also copies the weights, before 2.13."""
    try:
        with mock.patch.dict(pytree.SUPPORTED_SERIALIZED_TYPES, _missing_names(program)), quietly():
            writer = serde.GraphModuleSerializer(program.graph_signature, program.module_call_graph)
            graph_module = writer.serialize(program.graph_module)
    except Exception as error:
        raise Error(
            f"PyTorch cannot write this exported program: {first_line(error)}\n"
            "  change the model until torch.export.save takes its program"
        ) from error
    return serde._to_json_bytes(
        schema.ExportedProgram(
            graph_module=graph_module,
            opset_version={"aten": torch._C._get_max_operator_version()},
            range_constraints=serde.serialize_range_constraints(program.range_constraints),
            schema_version=schema.SchemaVersion(*schema.SCHEMA_VERSION),
            verifiers=[verifier.dialect for verifier in program.verifiers],
            torch_version=torch.__version__,
            guards_code=program._guards_code,
        )
    )


def _sample(program: ExportedProgram) -> bytes:
    """The program's example as a file holds it. One that cannot be pickled is left out, and its sizes serve instead."""
    compact = pytree.tree_map_only(torch.Tensor, torch.clone, program.example_inputs)  # A view would bring its base.
    try:
        return serde.serialize_torch_artifact(compact)
    except (pickle.PicklingError, AttributeError):
        return b""
