"""Tries a module on a few rows, to learn how it is called and where its prediction is."""

import copy
import inspect
import itertools
import re
from annotationlib import Format
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, first_line, listing
from mlflow_xai.inputs.features import tiled
from mlflow_xai.predictors.model import PassCounter, rows_agree
from mlflow_xai.predictors.pytorch import exported
from mlflow_xai.predictors.pytorch.calls import Call, Recorder
from mlflow_xai.predictors.pytorch.copying import PrivateCopy
from mlflow_xai.predictors.pytorch.head import find_head, named_outputs
from mlflow_xai.predictors.pytorch.network import CallingConvention, Network

FREE_THE_BATCH = "Log the model with an input_example of two rows or more."
_STRONGER = 1024
_MOST_ATTEMPTS = 64


@dataclass(frozen=True)
class Trial:
    private: PrivateCopy
    network: Network
    probe: list[Tensor]
    """The rows, as the data holds them."""
    scores: Tensor
    arguments: list[Tensor]
    calls: list[Call]
    output: Tensor
    """One pass, of two rows or more: what went in, each torch call, and what came out."""
    layers: list[list[str]]
    """The names of the parameters, layer by layer in the order in which they run."""
    quantised: bool
    row_by_row: bool
    """Whether a row's scores are the same every time, whatever else is in its batch."""
    notes: tuple[str, ...]


def run_trial(
    private: PrivateCopy,
    probe: list[Tensor],
    keys: Sequence[str] | None,
    columns: Sequence[str] | None,
    options: Options,
    labels: int | None,
    counter: PassCounter | None = None,
) -> Trial:
    """`keys` name a dict's inputs, `labels` counts the classes in the data, and `counter` is one to share."""
    module, failure = private.module, None
    for convention in itertools.islice(_conventions(private, probe, keys, columns), _MOST_ATTEMPTS):
        rows = convention.most_rows or max(2, len(probe[0]))
        arguments = convention.typed([tiled(part, rows) for part in probe])
        try:
            with (recorder := Recorder()):
                returned = convention.call(module, arguments)
            break
        except Exception as error:  # the user's code, which may fail in any way on the wrong input
            # A complaint about types says least, since the next attempt has other types.
            failure = error if failure is None or re.search(r"d?type\b", str(failure)) else failure
    else:
        assert failure is not None
        raise InputError(_misfit(probe, keys, columns, first_line(failure))) from failure
    if callable(options.output):
        output = options.output if private.graph is None else exported.on_own_output(private.graph, options.output)
        convention = copy.replace(convention, output=output)
        with recorder:
            returned = _scores_from(returned, output, rows)
    calls, notes = recorder.calls, private.notes
    layers = _layers(module, calls)

    def run(scale: float = 1) -> Any:
        scaled = [tiled(part * scale if part.is_floating_point() else part, rows) for part in probe]
        return convention.call(module, convention.typed(scaled))

    head = find_head(returned, calls, rows, options, labels, partial(_extremes, module, layers, run))
    if head.hides_logits and head.mix is None:
        notes += (
            "The model's logits are hidden behind its probabilities, so f is the log-probability. Log a model that "
            "returns logits to compare it with others.",
        )
    made = {id(t.untyped_storage()): t.nbytes for call in calls for t in call.results if t.layout == torch.strided}
    footprint = max(32, sum(made.values()) / sum(part.numel() for part in arguments))
    counter = counter or PassCounter(pass_budget(module, probe[0].device), footprint)
    counter.bytes_per_value = footprint
    network = Network(module, convention, head, counter)
    scores = head.scores(head.logits(returned, calls, rows))
    scores = network(probe) if rows < len(probe[0]) else scores[: len(probe[0])]
    quantised = (
        any(part.is_quantized for call in calls for part in call.results)
        or any("quantized" in type(part).__module__ for part in module.modules())
        or any(call.name.startswith(("quantize_per", "_weight_int")) for call in calls)
    )
    network, row_by_row = _row_by_row(network, probe, scores, private.tolerance)
    if quantised and not row_by_row:  # dynamic quantisation takes its scale from the whole batch
        network = copy.replace(network, convention=copy.replace(network.convention, most_rows=1))
        network, row_by_row = _row_by_row(network, probe, scores := network(probe), private.tolerance)
    if private.graph is not None and convention.most_rows:
        notes += (f"The model's batch size is frozen at {convention.most_rows}, which can be slow. {FREE_THE_BATCH}",)
    raw = named_outputs(returned)[head.output]
    return Trial(private, network, probe, scores, arguments, calls, raw, layers, quantised, row_by_row, notes)


def _scores_from(returned: Any, output: Callable[[Any], Any], rows: int) -> Tensor:
    remedy = "It gets what the model returns, and must give a tensor of (rows, classes) or (rows,)."
    try:
        scores = output(returned)
    except Exception as error:  # the user's code
        raise InputError(f"The function in `output` fails ({first_line(error)}). {remedy}") from error
    if not isinstance(scores, Tensor) or scores.shape[:1] != (rows,) or scores.ndim > 2:
        shown = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        raise InputError(f"For {rows} rows, the function in `output` returns {shown}. {remedy}")
    return scores


def parameter_names(private: PrivateCopy) -> list[str]:
    """The names of the module's positional arguments."""
    if private.graph is not None:
        return private.graph.meta["input_names"]
    parameters = inspect.signature(private.module.forward, annotation_format=Format.FORWARDREF).parameters
    return [name for name, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _conventions(
    private: PrivateCopy, probe: list[Tensor], keys: Sequence[str] | None, columns: Sequence[str] | None
) -> Iterator[CallingConvention]:
    """The ways to call the module, beginning with the one that leaves every input its own type."""
    names = parameter_names(private)
    if private.graph is not None:
        if keys and set(keys) != set(names):
            raise InputError(f"The inputs are named {listing(keys)}, but the model was logged for {listing(names)}.")
        order = tuple(map(list(keys).index, names)) if keys else None
        examples, rows = exported.placeholders(private.graph), exported.frozen_rows(private.graph)
        examples = [examples[names.index(key)] for key in keys] if keys else examples
        takes = [tuple(side if isinstance(side, int) else -1 for side in example.shape[1:]) for example in examples]
        if [len(shape) + 1 for shape in takes] != [part.ndim for part in probe] or any(
            side not in (-1, have) for shape, part in zip(takes, probe) for side, have in zip(shape, part.shape[1:])
        ):
            raise InputError(_misfit(probe, keys, columns, f"it was logged for {', '.join(map(str, takes))}"))
        dtypes = tuple(private.dtype if example.dtype in exported.HALVES else example.dtype for example in examples)
        yield CallingConvention(dtypes, order=order, fewest_rows=rows or 1, most_rows=rows)
        return
    options = [
        dict.fromkeys(
            [part.dtype, private.dtype] if part.is_floating_point() else [part.dtype, torch.int64, private.dtype]
        )
        for part in probe
    ]
    by_keyword = bool(keys) and (len(names) != 1 or names[0] in (keys or ()))
    for dtypes in itertools.product(*options):
        yield CallingConvention(dtypes, tuple(keys) if keys else None, as_one_dict=not by_keyword)


def _misfit(probe: list[Tensor], keys: Sequence[str] | None, columns: Sequence[str] | None, cause: str) -> str:
    shapes = [tuple(part.shape[1:]) for part in probe]
    if len(shapes[0]) == 3 and shapes[0][2] in (1, 3, 4):
        remedy = "The data is channels-last; if the model takes channels first, pass inputs.transpose(0, 3, 1, 2)."
    elif len(shapes) > 1 or keys:
        remedy = "Give a tuple in the order of the model's arguments, or a dict with the names that it expects."
    elif columns:
        remedy = (
            f"It was given the columns {', '.join(columns[:30])}. Columns that other options name, such as "
            "`sensitive`, are left out unless `inputs` lists them."
        )
    else:
        remedy = "Give the inputs as the model takes them; images are (rows, channels, height, width)."
    return f"The model does not run on samples of shape {', '.join(map(str, shapes))}: {cause}. {remedy}"


def _extremes(module: nn.Module, layers: list[list[str]], run: Any, read: Any) -> Tensor:
    """`read(returned)` when the last layer that moves it is made far stronger, and when it is also reversed."""
    usual, parameters = read(run()), dict(module.named_parameters())
    for layer in reversed(layers):
        kept, found = {name: parameters[name].clone() for name in layer}, []
        for factor in (_STRONGER, -_STRONGER, 1):
            for name, values in kept.items():
                parameters[name].data.copy_(values * factor)
            found += [read(run())] if factor != 1 else []
        if any(not torch.equal(values, usual) for values in found):
            return torch.stack(found)
    # No layer moves the output, so the inputs must. One that nothing moves shows no bound, and passes for a logit.
    return usual.new_tensor(torch.inf) if layers else torch.stack([read(run(sign * _STRONGER)) for sign in (1, -1)])


def _row_by_row(network: Network, probe: list[Tensor], scores: Tensor, tolerance: float) -> tuple[Network, bool]:
    """The network, told whether it can take one row alone, and whether a row's scores are its own."""
    last = [part[-1:] for part in probe]
    try:
        alone = network(last)
    except RuntimeError, IndexError, ValueError:  # as after squeeze(), which takes the axis of the rows with it
        network = copy.replace(network, convention=copy.replace(network.convention, fewest_rows=2))
        alone = network(last)
    again = torch.cat([network([part[:-1] for part in probe]), alone]) if len(scores) > 1 else alone
    size = scores.nan_to_num(0, 0, 0).abs().max().clamp(1e-2, 1)
    return network, bool(rows_agree(again / size, scores / size, tolerance).all())


def _layers(module: nn.Module, calls: list[Call]) -> list[list[str]]:
    """Parameters that these rows did not reach may serve others, and count as part of the first layer."""
    names = {id(tensor): name for name, tensor in module.named_parameters() if tensor.is_floating_point()}
    layers: dict[str, list[str]] = {}
    for identity in (id(operand) for call in calls if call.results for operand in call.operands):
        if name := names.pop(identity, None):
            layers.setdefault(name.rpartition(".")[0], []).append(name)
    found = list(layers.values())
    return [found[0] + list(names.values()), *found[1:]] if found else []


def pass_budget(module: nn.Module, device: torch.device) -> int:
    """The bytes of activations for one pass. On a CPU they should stay in the cache, but must outweigh the weights."""
    if device.type == "cuda":
        return min(2**33, torch.cuda.mem_get_info(device)[0] // 6)
    return min(2**29, max(2**25, 4 * sum(parameter.nbytes for parameter in module.parameters())))
