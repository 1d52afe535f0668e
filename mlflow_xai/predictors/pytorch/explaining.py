"""Makes a module that has been tried into a function of its features, and finds what gradients cannot see of it."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, fx

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need, Skip
from mlflow_xai.data.sources import Source
from mlflow_xai.inputs.features import Features, tiled
from mlflow_xai.inputs.layout import Usage, chosen, layout
from mlflow_xai.inputs.padding import Padding, conventions
from mlflow_xai.inputs.reader import Reader
from mlflow_xai.predictors.model import WITHOUT_GRADIENTS, rows_agree
from mlflow_xai.predictors.pytorch import exported, roles
from mlflow_xai.predictors.pytorch.blind_spots import why_no_gradient
from mlflow_xai.predictors.pytorch.channels_last import with_channels_last
from mlflow_xai.predictors.pytorch.copying import IN_EVAL_MODE
from mlflow_xai.predictors.pytorch.embeddings import Embeddings
from mlflow_xai.predictors.pytorch.gradients import RECURRENT
from mlflow_xai.predictors.pytorch.lookups import Lookup
from mlflow_xai.predictors.pytorch.model import TorchModel
from mlflow_xai.predictors.pytorch.network import Network
from mlflow_xai.predictors.pytorch.trial import Trial, parameter_names, run_trial

_STRUCTURE = ("token_type_ids", "position_ids")
"""Hugging Face's names for codes that say where a token stands, and not what it is."""
_NOT_ROW_BY_ROW = Skip(
    Need.MODEL,
    "The model's output for a row changes from call to call, or with the other rows in its batch.",
    f"Look for dropout, noise or batch statistics that stay on. {IN_EVAL_MODE}",
)
_QUANTISED = Skip(Need.GRADIENTS, "A quantised model has no gradients.", WITHOUT_GRADIENTS)


def explainable(
    trial: Trial,
    source: Source,
    rows: np.ndarray,
    columns: Sequence[str] | None,
    options: Options,
    is_reference: bool,
    usages: list[Usage] | None = None,
) -> TorchModel:
    """`rows` are those of the trial. `usages` describe the inputs, where the caller knows better than a pass shows."""
    if not trial.row_by_row:
        raise _NOT_ROW_BY_ROW
    trial = _in_single_precision(trial, source.keys, options)
    module, device = trial.network.module, trial.scores.device
    parameters = {id(tensor): name for name, tensor in module.named_parameters()}
    uses = [] if usages else roles.code_uses(trial.calls, trial.arguments, set(parameters))
    usages = usages or _usages(trial, uses, set(parameters), source.keys, options)
    features = layout(usages, source.keys, columns, options)
    explained = torch.cat([torch.full((math.prod(u.given),), not u.fixed, device=device) for u in usages])
    uses = [use for use in uses if explained[(use.origins[use.origins > 0] - 1) % len(explained)].any()]

    weights = frozenset(
        parameters[id(call.operands[1])]
        for call in trial.calls
        if call.name == "conv2d" and id(call.operands[1]) in parameters
    )
    network, stands_in = _for_speed_and_gradients(trial, features, weights)
    features = copy.replace(
        features,
        inputs=tuple(
            copy.replace(p, whole=not network.convention.dtypes[p.number].is_floating_point) for p in features.inputs
        ),
    )
    dtype = (
        torch.float64
        if torch.float64 in (network.convention.dtypes[p.number] for p in features.inputs)
        else torch.float32
    )
    padding = _padding(trial, features, uses)
    reader = Reader.of(source, features, device, dtype, padding, is_reference, options.progress and is_reference)
    graph = trial.private.graph
    model = TorchModel(
        reader=reader,
        forward=network,
        width=trial.scores.shape[1],
        threshold=options.threshold,
        counter=network.counter,
        stands_in=stands_in,
        probe_rows=reader.batches(rows, len(rows))[0],
        parameter_layers=trial.layers,
        convolution_weights=weights,
        has_convolutions=any(call.name.startswith("conv") for call in trial.calls),
        has_attention=roles.has_attention(trial.calls),
        layer_names=tuple(name for name, _ in module.named_modules() if name)
        if graph is None
        else exported.layer_names(graph),
        is_exported=graph is not None,
        graph=_graph_of(network, trial),
        embeddings=Embeddings.at(uses, trial.arguments),
        no_gradient=_QUANTISED if trial.quantised else None,
        quantised=trial.quantised,
    )
    return model if model.no_gradient else copy.replace(model, no_gradient=why_no_gradient(model))


def _graph_of(network: Network, trial: Trial) -> fx.GraphModule | None:
    """The exported graph, if it is all that the network computes."""
    graph = trial.private.graph
    if graph is None or network.convention.output is not None:
        return None
    return graph if network.module is trial.network.module else exported.thawed(graph)


def _in_single_precision(trial: Trial, keys: Sequence[str] | None, options: Options) -> Trial:
    if not trial.private.half:
        return trial
    probe = [part.float() if part.dtype in exported.HALVES else part for part in trial.probe]
    options = options.model_copy(update={"output": options.output or trial.network.head.output})
    try:
        return run_trial(trial.private.widened(), probe, keys, None, options, None, trial.network.counter)
    except InputError:  # its code insists on half precision
        return trial


def _usages(
    trial: Trial, uses: list[roles.CodeUse], parameters: set[int], keys: Sequence[str] | None, options: Options
) -> list[Usage]:
    arguments = trial.arguments
    names = list(keys or [*parameter_names(trial.private), *(f"input {n}" for n in range(len(arguments)))])
    sizes = [part[0].numel() for part in arguments]
    whole = {
        n for n, part in enumerate(trial.probe) if not part.is_floating_point() and not arguments[n].is_floating_point()
    }
    looked_up = torch.zeros(sum(sizes), dtype=torch.bool)
    for use in uses:
        looked_up[((use.origins[use.origins > 0] - 1) % sum(sizes)).cpu()] = True
    coded = looked_up.split(sizes)
    if options.fixed is not None:
        fixed = set(chosen(options.fixed, names[: len(arguments)], "input in `fixed`"))
    elif len(arguments) > 1:
        whole |= {n for n, part in enumerate(trial.probe) if not part.is_floating_point()}
        numbers = roles.used_as_numbers(trial.calls, arguments, trial.output, parameters) if whole else set()
        fixed = {n for n in whole if (not coded[n].any() and n not in numbers) or names[n] in _STRUCTURE}
        fixed |= {n for n in range(len(arguments)) if names[n] == "attention_mask"}
    else:
        fixed = set()
    return [
        Usage(
            names[number],
            tuple(part.shape[1:]),
            fixed=number in fixed,
            looked_up=coded[number].view(part.shape[1:]) if coded[number].any() else None,
            blank_token=_blank_token(trial, uses, number),
            channels_last=roles.channels_last(trial.calls, tuple(part.shape[1:])),
        )
        for number, part in enumerate(arguments)
    ]


def _token_lookup(uses: list[roles.CodeUse], arguments: Sequence[Tensor], number: int) -> Lookup | None:
    """The lookup that takes all of that input as it is, if it is (rows, tokens)."""
    ids, sizes = arguments[number], [part[0].numel() for part in arguments]
    everything = torch.cat([part.reshape(len(part), -1).long() for part in arguments], dim=1).flatten()
    for use in uses if ids.ndim == 2 and ids.shape[1] > 1 else ():
        place = use.origins.flatten() - 1
        inside = (place % sum(sizes) - sum(sizes[:number])).div(sizes[number], rounding_mode="floor") == 0
        covers = inside.sum() == ids.numel() and use.lookup
        if covers and use.lookup and torch.equal(use.lookup.codes.flatten()[inside].long(), everything[place[inside]]):
            return use.lookup
    return None


def _blank_token(trial: Trial, uses: list[roles.CodeUse], number: int) -> int | None:
    lookup = _token_lookup(uses, trial.arguments, number) if uses else None
    return lookup and (lookup.padding_id or 0)


def _for_speed_and_gradients(trial: Trial, features: Features, weights: frozenset[str]) -> tuple[Network, bool]:
    """The network that is explained, and whether it is a guess that must be checked on each row."""
    network, graph, guessed = trial.network, trial.private.graph, False

    def agrees(candidate: Network, rows: int = len(trial.scores)) -> bool:
        try:
            found = candidate([tiled(part, rows) for part in trial.probe])
        except Exception:  # the model's own code, in a form that it was not written for
            return False
        return found.shape[0] == rows and bool(rows_agree(found, tiled(trial.scores, rows)).all())

    # A whole number that is no code gets its gradient as a float.
    numbers = {part.number: part for part in features.inputs if len(part.codes) < part.shape[0]}
    dtypes = list(network.convention.dtypes)
    if whole := [number for number in numbers if not dtypes[number].is_floating_point]:
        coded = any(numbers[number].codes for number in whole)
        floats = tuple(trial.private.dtype if number in whole else dtype for number, dtype in enumerate(dtypes))
        convention = copy.replace(network.convention, dtypes=floats, codes_as_floats=coded)
        if agrees(candidate := copy.replace(network, convention=convention)):
            network, guessed = candidate, True
    # The recurrent kernels do not check the size of their state, and write past it if the guess is wrong.
    if graph is not None and network.convention.most_rows and not any(call.name in RECURRENT for call in trial.calls):
        convention = copy.replace(network.convention, fewest_rows=1, most_rows=None)
        candidate = copy.replace(network, module=exported.Program(exported.thawed(graph)), convention=convention)
        if len(trial.scores) > 1 and agrees(candidate, len(trial.scores) + network.convention.most_rows):
            network, guessed = candidate, True
    if weights and not trial.quantised:
        network = copy.replace(network, faster=with_channels_last(network.module, weights))
    return network, guessed


def _padding(trial: Trial, features: Features, uses: list[roles.CodeUse]) -> Padding | None:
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
