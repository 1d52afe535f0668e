"""Reads off one recorded pass what a model does with each input: computes with it, looks it up, or is steered by it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mlflow_xai.predictors.pytorch.calls import Call, tensors_in
from mlflow_xai.predictors.pytorch.gradients import RECURRENT
from mlflow_xai.predictors.pytorch.lookups import LOOKUPS, Lookup

# fmt: off
_REARRANGING = frozenset({
    "__getitem__", "select", "slice", "narrow", "index", "index_select", "gather", "view", "reshape", "flatten",
    "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t", "T", "mT", "movedim", "swapaxes", "split",
    "split_with_sizes", "chunk", "unbind", "expand", "repeat", "flip", "roll", "cat", "concat", "stack", "hstack",
    "masked_select",
})
_ADDING = frozenset({"cat", "concat", "stack", "hstack", "column_stack", "add", "add_", "sub", "sub_", "__setitem__"})
# fmt: on
FUSED_ATTENTION = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
_INDEXING = frozenset({"__getitem__", "index", "index_select"})
_ACROSS_POSITIONS = ("cum", "sort", "argsort", "softmax", "matmul", "linear", "conv", "pad")
_STEERING = ("softmax", "attention", "masked_fill", "pack_padded", "index", "gather", "scatter", "_like")


@dataclass(frozen=True)
class CodeUse:
    """One call that looks up elements of the inputs."""

    origins: Tensor
    """For each code, 1 + its place among the elements of all rows and inputs, or 0 if it comes from none."""
    lookup: Lookup | None
    """None for `one_hot` and for indexing, at which there is no embedding to attribute."""
    place: int
    """How many lookups come before it in the pass."""


def code_uses(calls: Sequence[Call], arguments: Sequence[Tensor], parameters: set[int]) -> list[CodeUse]:
    """Follows each element to where it is looked up, by doing to its number what the pass did to its value."""
    rows, sizes = len(arguments[0]), [math.prod(part.shape[1:]) for part in arguments]
    if not any(call.name in LOOKUPS | _INDEXING | {"one_hot"} for call in calls):
        return []
    numbers = torch.arange(1, rows * sum(sizes) + 1, device=arguments[0].device).view(rows, -1).split(sizes, dim=1)
    origins = {id(part): found.reshape(part.shape) for part, found in zip(arguments, numbers)}
    uses, place = [], 0
    for call in calls:
        known = [operand for operand in call.operands if id(operand) in origins]
        if call.name in LOOKUPS:
            lookup = Lookup(*call[:4])
            uses += [CodeUse(origins[id(lookup.codes)], lookup, place)] if id(lookup.codes) in origins else []
            place += 1
        elif not known:
            continue
        elif call.name == "one_hot" or (call.name in _INDEXING and id(call.args[0]) in parameters):
            uses.append(CodeUse(origins[id(known[0])], None, place))
        elif call.name in _REARRANGING and any(id(data) in origins for data in tensors_in(call.args[:1])):
            data = [
                origins.get(id(part), torch.zeros_like(part, dtype=torch.long)) for part in tensors_in(call.args[:1])
            ]
            first = data[0].contiguous() if isinstance(call.args[0], Tensor) else data
            origins |= zip(map(id, call.results), tensors_in(call.function(first, *call.args[1:], **call.kwargs)))
        elif isinstance(call.result, Tensor) and call.result.dtype != torch.bool:
            elementwise = not any(word in call.name for word in _ACROSS_POSITIONS) and not _is_layer(call, parameters)
            if elementwise and (alike := [part for part in known if part.shape == call.result.shape]):
                origins[id(call.result)] = origins[id(alike[0])]
    return uses


def used_as_numbers(
    calls: Sequence[Call], arguments: Sequence[Tensor], returned: Tensor, parameters: set[int]
) -> set[int]:
    """The inputs whose values reach a layer or the output by themselves, or joined or added to others.

    A mask, a length or an edge gets there only by acting on another input.
    """
    depends = {id(part): {number} for number, part in enumerate(arguments)}
    carries, found = dict(depends), set[int]()
    for call in calls:
        flowing = [id(operand) for operand in call.operands if id(operand) in depends]
        if not flowing or not call.results:
            continue
        sources, carried = (set[int]().union(*(table.get(key, ()) for key in flowing)) for table in (depends, carries))
        first = carries.get(id(call.operands[0]), set())
        if call.name in LOOKUPS:
            carried = set()
        elif _is_layer(call, parameters):
            found, carried = found | first, set()
        elif call.name in _REARRANGING - _ADDING or "pack_padded" in call.name:
            carried = first
        elif call.name not in _ADDING:
            compares = call.results[0].dtype == torch.bool and call.operands[0].dtype != torch.bool
            acts_on_another = len({frozenset(depends[key]) for key in flowing}) > 1
            if compares or acts_on_another or any(word in call.name for word in _STEERING):
                carried = set()
        for result in call.results:
            depends[id(result)], carries[id(result)] = sources, carried
    return found | carries.get(id(returned), set())


def _is_layer(call: Call, parameters: set[int]) -> bool:
    return any(id(operand) in parameters for operand in call.operands[1:])


def channels_last(calls: Sequence[Call], given: tuple[int, ...]) -> bool | None:
    """Whether the first convolution or recurrent layer that takes an input of this shape finds its channels last."""
    for call in calls:
        if call.name in RECURRENT and len(given) == 2 and tuple(call.args[0].shape[1:]) == given:
            return True
        if call.name == f"conv{len(given) - 1}d":
            shape, moved = tuple(call.operands[0].shape[1:]), (given[-1], *given[:-1])
            # A series that a convolution takes as it is may still be laid out as (steps, channels).
            if (shape == given) != (shape == moved) and (len(given) > 2 or shape == moved):
                return shape == moved
            return None
    return None


def has_attention(calls: Sequence[Call]) -> bool:
    """Whether the pass has fused attention, or a softmax over positions that a matrix product follows."""
    weighed = False
    for call in calls:
        if call.name in FUSED_ATTENTION or (weighed and call.name in ("matmul", "__matmul__", "bmm", "einsum")):
            return True
        weighed |= call.name == "softmax" and call.result.ndim > 2
    return False
