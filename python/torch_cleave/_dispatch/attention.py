"""Keeps a step of decoding from copying its whole cache.

With grouped-query attention, several heads of queries share one head of keys and values. An exported graph repeats
each shared head first, which at 2,000 tokens takes longer than the attention. For one new token there is no need: the
heads of a group can be the rows of one query.

    queries [batch, 9, 1, 64], keys [batch, 3, length, 64] repeated to 9 heads
    queries [batch, 3, 3, 64], keys [batch, 3, length, 64]

The kernel then sums in another order. In 16 bits that is enough to change the tokens, so those graphs stay as they are.
"""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

aten = torch.ops.aten


def share_repeated_heads(program: ExportedProgram) -> None:
    graph = program.graph
    for attention in graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        query, keys, values, *rest = attention.args
        repeats = [_repeat_before(keys), _repeat_before(values)]
        if (
            repeats[0] is None
            or repeats[1] is None
            or repeats[0][1] != repeats[1][1]
            or not _is_for_one_token(attention)
            or _value(query).dtype.itemsize < 4
        ):
            continue

        def add(target: Any, *args: Any, like: Node = attention, **kwargs: Any) -> Node:
            node: Node = graph.call_function(target, args, kwargs)
            with like.meta["val"].fake_mode:
                value = target(*torch.fx.map_arg(args, _value), **torch.fx.map_arg(kwargs, _value))
            node.meta = {**like.meta, "val": value}
            return node

        with graph.inserting_before(attention):
            rows = add(aten.unflatten.int, add(aten.select.int, query, 2, 0), 1, repeats[0][1])
            shared = [add(aten.select.int, each[0], 2, 0) for each in repeats if each]
            result = add(attention.target, rows, *shared, *rest, **attention.kwargs)
            attention.replace_all_uses_with(add(aten.unsqueeze.default, add(aten.flatten.using_ints, result, 1, 2), 2))
        graph.erase_node(attention)


def _value(node: Any) -> Any:
    return node.meta["val"]


def _fixed(sizes: Any) -> list[int | None]:
    """Comparing a dynamic size would add a guard, so those are None."""
    return [size if isinstance(size, int) else None for size in sizes]


def _repeat_before(node: Any) -> tuple[Node, list[int]] | None:
    """For `x.expand(batch, heads, group, length, width).reshape(batch, heads * group, ...)`: x, and [heads, group]."""
    if node.target != aten.reshape.default or node.args[0].target != aten.expand.default:
        return None
    source = node.args[0].args[0]
    before, expanded, after = (_value(each).shape for each in (source, node.args[0], node))
    if (len(before), len(expanded), len(after)) != (5, 5, 4):
        return None
    heads, group = _fixed(expanded[1:3])
    # Sizes are compared as their formulas, for the same reason as in `_fixed`.
    is_repeat = (
        heads
        and group
        and _text(before) == _text([expanded[0], heads, 1, *expanded[3:]])
        and _text(after) == _text([expanded[0], heads * group, *expanded[3:]])
    )
    return (source, [heads, group]) if heads and group and is_repeat else None


def _text(sizes: Any) -> list[str]:
    return [str(size) for size in sizes]


def _is_for_one_token(attention: Node) -> bool:
    """Whether each head has one query, and all have the same mask."""
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    given: dict[str, Any] = dict(zip(names, attention.args, strict=False)) | dict(attention.kwargs)
    mask = [] if given.get("attn_mask") is None else _fixed(_value(given["attn_mask"]).shape[-3:-1])
    query, keys = (_fixed(_value(given[name]).shape) for name in names[:2])
    is_plain = not given.get("dropout_p") and not given.get("is_causal")
    return (
        is_plain
        and query[1:3] == [keys[1], 1]
        and all(size == 1 for size in mask)
        and all(user.op != "output" for user in attention.users)
    )
