"""A model and a data set, fitted to each other."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlflow_xai.config import Options
from mlflow_xai.core.errors import InputError, Need, Skip, first_line, listing
from mlflow_xai.core.features import Features
from mlflow_xai.data.images import ImageFiles, Processing
from mlflow_xai.data.layout import layout, positions
from mlflow_xai.data.profile import Baseline, Profile, baseline, commonest, profile
from mlflow_xai.data.samples import Samples
from mlflow_xai.data.sources import Source, Table
from mlflow_xai.data.texts import Texts, Tokens
from mlflow_xai.engine.progress import bar
from mlflow_xai.model import codes
from mlflow_xai.model.model import Model
from mlflow_xai.model.network import slopes
from mlflow_xai.model.opening import copy_of, open_model
from mlflow_xai.model.text import OnEmbeddings

_PROBE_ROWS = {"table": 16, "mixed": 4}
_CHUNK_VALUES = 2**20
"""Read at a time. Larger chunks leave holes in the heap, and the peak then grows with the data."""


@dataclass
class Subject:
    size: int
    features: Features
    source: Source | None
    """None where the data holds attributions alone."""
    device: torch.device
    dtype: torch.dtype = torch.float32
    model: Model | None = None
    text: OnEmbeddings | None = None
    profile: Profile | None = None
    codes: dict[int, float] = field(default_factory=dict)
    """A column that holds codes, to its commonest value."""
    notes: list[str] = field(default_factory=list)

    def load(self, rows: np.ndarray) -> Tensor:
        """Those rows as the engine's tensor, on the device."""
        if self.source is None:
            return torch.zeros(len(rows), *self.features.shape, device=self.device, dtype=self.dtype)
        parts = [torch.from_numpy(part).to(self.device) for part in self.source.read(rows)]
        if self.text is not None:
            return self.text.embed(parts[0]).mT.contiguous()
        found = [tuple(part.shape[1:]) for part in parts]
        if found != self.features.given:
            raise InputError(
                f"Row {rows[0]} has shape {found}, but row 0 has {self.features.given}. Give all one size."
            )
        return self.features.pack([part.to(self.dtype) for part in parts]).contiguous()

    def batches(self, rows: np.ndarray, size: int) -> list[np.ndarray]:
        return np.split(rows, range(size, len(rows), size)) if self.source is None else self.source.batches(rows, size)

    def chunks(self, shown: bool = False) -> Iterator[tuple[np.ndarray, Tensor]]:
        size = max(1, _CHUNK_VALUES // int(np.prod(self.features.shape)))
        for rows in bar(self.batches(np.arange(self.size), size), "Reading the data", shown):
            yield rows, self.load(rows)

    def baseline(self, given: Any) -> Baseline:
        if self.text is not None:
            mean = self.text.embed(torch.tensor([self.text.blank], device=self.device)).T
            if not isinstance(given, str | int | float):
                raise InputError("For text, `baseline` is 'mean', which stands for the mask token, or a number.")
        else:
            mean = torch.zeros(self.features.shape) if self.profile is None else self.profile.mean
        return baseline(given, mean, self.codes, self.features, self.size).to(self.device)

    def to(self, device: torch.device) -> Subject:
        moved = self.profile and Profile(*(part.to(device) for part in vars(self.profile).values()))
        model = self.model and self.model.to(device)
        return replace(self, features=self.features.to(device), device=device, model=model, profile=moved)


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.zeros(1, dtype=torch.float64, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"device={name!r} cannot be used ({first_line(error)}). Choose 'cpu' or a CUDA GPU.") from None


def is_pipeline(model: Any) -> bool:
    return (
        "transformers" in sys.modules
        and isinstance(getattr(model, "model", None), nn.Module)
        and hasattr(model, "task")
    )


def is_torch(model: Any) -> bool:
    return isinstance(model, nn.Module | torch.export.ExportedProgram) or is_pipeline(model)


def with_model(model: Any, samples: Samples, options: Options, device: torch.device, labels: int | None) -> Subject:
    """Checks that the model runs on the data, and reads the data once for its profile."""
    source, pipeline = samples.inputs, model if is_pipeline(model) else None
    if source is None:
        raise InputError("There is a model but the data has no inputs. Give `inputs`, or pass None as the model.")
    if options.image and not isinstance(source, ImageFiles):
        raise InputError("`image` is for image files. Arrays reach the model as they are, so scale them yourself.")
    if pipeline and not pipeline.task.endswith(("text-classification", "sentiment-analysis", "image-classification")):
        raise InputError(f"A {pipeline.task} pipeline cannot be evaluated. Text and image classifiers can.")
    private = copy_of(pipeline.model if pipeline else model, device)
    subject = Subject(samples.size, Features("text", ()), source, device, private.dtype, notes=private.notes)
    if pipeline and isinstance(source, Texts):
        private.module = subject.text = text = OnEmbeddings(private.module, pipeline.tokenizer)
        subject.source = source = Tokens(source, pipeline.tokenizer, text.longest)
        if source.truncated:
            subject.notes.append(f"{source.truncated} texts are cut to the model's limit of {text.longest} tokens.")
        probe, whole = subject.load(np.array([np.abs(source.lengths - 16).argmin()])), [False]
        subject.features = Features("text", (tuple(probe.shape[1:]),), channels_last=True)
        probe = torch.cat([probe, probe.flip(2)])
    else:
        if isinstance(source, ImageFiles):
            subject.source = source = (
                replace(source, geometry=Processing(pipeline.image_processor))
                if pipeline and options.image is None
                else source.resized(options.image, *private.image_shape())
            )
        first = _lay_out(subject, samples, options)
        whole = [part.dtype.kind in "biu" for part in first]
        rows = np.linspace(0, samples.size - 1, min(samples.size, _PROBE_ROWS.get(subject.features.kind, 2)))
        probe = subject.load(rows.astype(int))
        if not probe.isfinite().all():
            profile(subject.chunks(), subject.features)  # names every such row, before the model trips over one
    subject.model = open_model(private, subject.features, probe, whole, options, labels)
    subject.profile = profile(subject.chunks(options.progress), subject.features)
    return subject


def without_model(samples: Samples, options: Options, device: torch.device) -> Subject:
    """For attributions that were made elsewhere. They give the layout where there are no inputs."""
    source = None if isinstance(samples.inputs, Texts) else samples.inputs
    subject = Subject(samples.size, Features("table", ()), source, device)
    maps = [maps.read(np.arange(1)) for maps in samples.attributions.values()]
    widest = max(maps, key=lambda parts: sum(part.size for part in parts))
    subject.dtype = torch.float64 if any(parts[0].dtype == np.float64 for parts in maps) else torch.float32
    shapes = [part.shape[1:] for part in widest]
    if isinstance(source, ImageFiles):
        subject.source = source.resized(options.image, shapes[0][0] if len(shapes[0]) == 3 else None, shapes[0][-2:])
    if source is not None:
        _lay_out(subject, samples, options)
        subject.profile = profile(subject.chunks(options.progress), subject.features)
        return subject
    masks = samples.masks
    grid = masks.raw(int(masks.present.argmax())).shape if masks and masks.present.any() else None
    if len(shapes[0]) == 2 and (grid is None or grid[-2:] == shapes[0]):
        shapes = [(1, *shapes[0])]
    subject.features = layout(shapes, samples.feature_names, options).to(device)
    return subject


def _lay_out(subject: Subject, samples: Samples, options: Options) -> list[np.ndarray]:
    assert subject.source is not None
    first = subject.source.read(np.arange(1))
    names = samples.feature_names or (list(samples.inputs.frame.columns) if isinstance(samples.inputs, Table) else None)
    subject.features = layout([part.shape[1:] for part in first], names, options).to(subject.device)
    return first


def find_codes(subject: Subject, options: Options) -> None:
    """Finds the columns that hold codes, whether the options or the model say so, and what gradients cannot see."""
    model, features, found = subject.model, subject.features, subject.profile
    if model is None or found is None:
        return
    blocks = [positions(columns, features.columns) for columns in options.features.values()]
    single = positions(options.categorical, features.columns)
    steep = model.slopes() > 0
    instead = "Use feature_ablation, occlusion, lime or kernel_shap."
    if features.flat:
        is_column = torch.cat([torch.full(shape, len(shape) == 1).flatten() for shape in features.shapes])
        level = (~steep & is_column.to(steep.device) & (found.low < found.high)).nonzero()[:, 0].tolist()
        unseen, model.embedded = codes.find_codes(model.plain, model.probe, level, found.low, found.high)
        single += [column for column in unseen if (model.probe[:, column] % 1 == 0).all()]
        embedded = set(model.embedded.owners.tolist()) if model.embedded else set()
        if blind := [features.columns[column] for column in unseen if column not in embedded]:
            model.no_gradient = Skip(Need.GRADIENTS, f"The model uses {listing(blind)} without a gradient.", instead)
    if not steep.any() and not (model.embedded or model.no_gradient):
        scores, gradient = slopes(model.plain, model.probe)
        if (scores != scores[0]).any() and not gradient.any():
            model.no_gradient = Skip(Need.GRADIENTS, "The model's output has no gradient.", instead)
    grouped = {column for block in blocks for column in block}
    blocks += [[column] for column in dict.fromkeys(single) if column not in grouped]
    subject.codes = commonest(subject.chunks(), blocks)
    if subject.codes:
        found.scale[list(subject.codes)] = found.continuous[list(subject.codes)] = 0
