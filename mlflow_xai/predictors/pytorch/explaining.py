"""Makes a module that has been tried into a function of its features."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import fx

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need, Skip
from mlflow_xai.data.sources import Source
from mlflow_xai.inputs.features import Features, tiled
from mlflow_xai.inputs.layout import Usage, layout
from mlflow_xai.inputs.reader import Reader
from mlflow_xai.predictors.model import WITHOUT_GRADIENTS, rows_agree
from mlflow_xai.predictors.pytorch import exported, roles
from mlflow_xai.predictors.pytorch.blind_spots import why_no_gradient
from mlflow_xai.predictors.pytorch.channels_last import with_channels_last
from mlflow_xai.predictors.pytorch.copying import IN_EVAL_MODE
from mlflow_xai.predictors.pytorch.embeddings import Embeddings
from mlflow_xai.predictors.pytorch.gradients import RECURRENT
from mlflow_xai.predictors.pytorch.model import TorchModel
from mlflow_xai.predictors.pytorch.network import Network
from mlflow_xai.predictors.pytorch.trial import Trial, run_trial
from mlflow_xai.predictors.pytorch.usages import find_padding, find_usages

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
    usages, uses = (usages, []) if usages else find_usages(trial, source.keys, options)
    features = layout(usages, source.keys, columns, options)

    guess = _for_any_batch_size(_with_floats(trial.network, trial, features), trial)
    network, weights = guess, _convolution_weights(trial)
    if weights and not trial.quantised:
        network = copy.replace(network, faster=with_channels_last(network.module, weights))
    dtypes = [network.convention.dtypes[part.number] for part in features.inputs]
    inputs = (copy.replace(part, whole=not dtype.is_floating_point) for part, dtype in zip(features.inputs, dtypes))
    features = copy.replace(features, inputs=tuple(inputs))
    dtype, padding = torch.float64 if torch.float64 in dtypes else torch.float32, find_padding(trial, features, uses)
    shown = options.progress and is_reference
    reader = Reader.of(source, features, trial.scores.device, dtype, padding, is_reference, shown)

    graph = trial.private.graph
    layers = [name for name, _ in network.module.named_modules()][1:] if graph is None else exported.layer_names(graph)
    model = TorchModel(
        reader=reader,
        forward=network,
        width=trial.scores.shape[1],
        threshold=options.threshold,
        counter=network.counter,
        stands_in=guess is not trial.network,
        probe_rows=reader.batches(rows, len(rows))[0],
        parameter_layers=trial.layers,
        convolution_weights=weights,
        has_convolutions=any(call.name.startswith("conv") for call in trial.calls),
        has_attention=roles.has_attention(trial.calls),
        layer_names=tuple(layers),
        is_exported=graph is not None,
        graph=_graph_of(network, trial),
        embeddings=Embeddings.at(uses, trial.arguments),
        no_gradient=_QUANTISED if trial.quantised else None,
        quantised=trial.quantised,
    )
    return model if model.no_gradient else copy.replace(model, no_gradient=why_no_gradient(model))


def _convolution_weights(trial: Trial) -> frozenset[str]:
    used = {id(call.operands[1]) for call in trial.calls if call.name == "conv2d"}
    return frozenset(name for name, tensor in trial.network.module.named_parameters() if id(tensor) in used)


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


def _with_floats(network: Network, trial: Trial, features: Features) -> Network:
    """A whole number that is no code gets its gradient as a float, if the model takes it so."""
    dtypes = network.convention.dtypes
    numbers = [part for part in features.inputs if len(part.codes) < part.shape[0]]
    whole = {part.number: bool(part.codes) for part in numbers if not dtypes[part.number].is_floating_point}
    floats = tuple(trial.private.dtype if number in whole else dtype for number, dtype in enumerate(dtypes))
    convention = copy.replace(network.convention, dtypes=floats, codes_as_floats=any(whole.values()))
    guess = copy.replace(network, convention=convention)
    return guess if whole and _agrees(guess, trial, len(trial.scores)) else network


def _for_any_batch_size(network: Network, trial: Trial) -> Network:
    graph, frozen, rows = trial.private.graph, network.convention.most_rows, len(trial.scores)
    # The recurrent kernels do not check the size of their state, and write past it if the guess is wrong.
    if graph is None or not frozen or rows == 1 or any(call.name in RECURRENT for call in trial.calls):
        return network
    convention = copy.replace(network.convention, fewest_rows=1, most_rows=None)
    guess = copy.replace(network, module=exported.Program(exported.thawed(graph)), convention=convention)
    return guess if _agrees(guess, trial, rows + frozen) else network


def _agrees(guess: Network, trial: Trial, rows: int) -> bool:
    """Whether the guess is worth using. It is still checked on each row that it serves."""
    try:
        found = guess([tiled(part, rows) for part in trial.probe])
    except Exception:  # the model's own code, in a form that it was not written for
        return False
    return len(found) == rows and bool(rows_agree(found, tiled(trial.scores, rows)).all())
