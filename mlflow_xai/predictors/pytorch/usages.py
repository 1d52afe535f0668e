"""What each input of a module that has been tried is: numbers, codes, something fixed, or padding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlflow_xai.config import Options
from mlflow_xai.inputs.features import Features
from mlflow_xai.inputs.layout import Usage, chosen
from mlflow_xai.inputs.padding import Padding, conventions
from mlflow_xai.predictors.model import rows_agree
from mlflow_xai.predictors.pytorch import roles
from mlflow_xai.predictors.pytorch.lookups import Lookup
from mlflow_xai.predictors.pytorch.roles import CodeUse
from mlflow_xai.predictors.pytorch.trial import Trial, parameter_names

_STRUCTURE = ("token_type_ids", "position_ids")
"""Hugging Face's names for codes that say where a token stands, and not what it is."""


def find_usages(trial: Trial, keys: Sequence[str] | None, options: Options) -> tuple[list[Usage], list[CodeUse]]:
    """Each input's usage, and the calls that look up the codes of those that are not fixed."""
    arguments, parameters = trial.arguments, set(map(id, trial.network.module.parameters()))
    names = [*(keys or parameter_names(trial.private)), *(f"input {n}" for n in range(len(arguments)))][
        : len(arguments)
    ]
    uses = roles.code_uses(trial.calls, arguments, parameters)
    coded = _looked_up(uses, arguments)
    if options.fixed is not None:
        fixed = set(chosen(options.fixed, names, "input in `fixed`"))
    elif len(arguments) > 1:
        whole = {n for n, part in enumerate(trial.probe) if not part.is_floating_point()}
        numbers = roles.used_as_numbers(trial.calls, arguments, trial.output, parameters) if whole else set()
        fixed = {n for n in whole if (n not in coded and n not in numbers) or names[n] in _STRUCTURE}
        fixed |= {n for n, name in enumerate(names) if name == "attention_mask"}
    else:
        fixed = set()
    usages = []
    for number, part in enumerate(arguments):
        shape, lookup = tuple(part.shape[1:]), _token_lookup(uses, arguments, number)
        usages.append(
            Usage(
                names[number],
                shape,
                fixed=number in fixed,
                looked_up=coded.get(number),
                blank_token=lookup and (lookup.padding_id or 0),
                channels_last=roles.channels_last(trial.calls, shape),
            )
        )
    return usages, [use for use in uses if _looked_up([use], arguments).keys() - fixed]


def _looked_up(uses: Sequence[CodeUse], arguments: Sequence[Tensor]) -> dict[int, Tensor]:
    """For each input that has any, true at the elements that these calls look up."""
    sizes = [part[0].numel() for part in arguments]
    flags = torch.zeros(sum(sizes), dtype=torch.bool)
    for use in uses:
        flags[((use.origins[use.origins > 0] - 1) % len(flags)).cpu()] = True
    return {n: own.view(arguments[n].shape[1:]) for n, own in enumerate(flags.split(sizes)) if own.any()}


def _token_lookup(uses: Sequence[CodeUse], arguments: Sequence[Tensor], number: int) -> Lookup | None:
    """The lookup that takes all of that input as it is, if it is (rows, tokens)."""
    ids, sizes = arguments[number], [part[0].numel() for part in arguments]
    if not uses or ids.ndim != 2 or ids.shape[1] == 1:
        return None
    everything = torch.cat([part.reshape(len(part), -1).long() for part in arguments], dim=1).flatten()
    for use in uses:
        place = use.origins.flatten() - 1
        inside = (place >= 0) & ((place % sum(sizes) - sum(sizes[:number])) // sizes[number] == 0)
        covers = inside.sum() == ids.numel()
        if covers and use.lookup and torch.equal(use.lookup.codes.flatten()[inside].long(), everything[place[inside]]):
            return use.lookup
    return None


def find_padding(trial: Trial, features: Features, uses: Sequence[CodeUse]) -> Padding | None:
    """The positions that a fixed input hides from the model, or else those that hold its embedding's padding id."""
    for padding in conventions(features, trial.probe):
        if _is_ignored(trial, features, padding):
            return padding
    for part in features.inputs:
        lookup = _token_lookup(uses, trial.arguments, part.number) if part.grid and part.codes else None
        if lookup and lookup.padding_id is not None:
            return Padding(frozenset({part.number}), part.grid[0], part.number, "token", lookup.padding_id)
    return None


def _is_ignored(trial: Trial, features: Features, padding: Padding) -> bool:
    """Whether the scores stay as they are when the supposed padding gets other values, and only then."""
    real, moved = padding.real(trial.probe), []
    for where in (~real, real):
        changed = list(trial.probe)
        for part in (part for part in features.inputs if part.number in padding.inputs):
            values = part.channels_first(changed[part.number])
            other = values.gather(2, real.int().argmax(1)[:, None, None].expand_as(values)).roll(1, 0)
            changed[part.number] = part.as_given(torch.where(where[:, None], other, values))
        moved.append(not rows_agree(trial.network(changed), trial.scores, 1e-5).all())
    return (
        not moved[0] and (moved[1] or len(real) == 1) and (padding.form != "inverted mask" or bool(real.any(1).all()))
    )
