"""Numeric inputs that are read a few rows at a time: arrays, memory maps, tables and torch Datasets."""

import hashlib
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, default_collate

from mlflow_xai.core.errors import InputError, first_line, listing

_CHUNK_BYTES = 2**24
"""Digests depend on it, so it must stay as it is."""


class Source(ABC):
    """Rows that can be read in any order."""

    keys: tuple[str, ...] | None = None
    """The names of the model's inputs, if they came as a dict."""
    lengths: np.ndarray | None = None
    """Each row's length, where those differ."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        """Those rows, as a new array for each of the model's inputs."""

    def settings(self) -> Any:
        """What it makes its rows with, besides the data."""
        return None

    def batches(self, rows: np.ndarray, size: int) -> list[np.ndarray]:
        """The rows, split into groups that can be read together."""
        return in_batches(rows, size, self.lengths)

    def chunks(self) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Every row, with its position, a few megabytes at a time."""
        row_bytes = sum(part.nbytes for part in self.read(np.arange(1)))
        for rows in self.batches(np.arange(len(self)), max(1, _CHUNK_BYTES // max(1, row_bytes))):
            yield rows, self.read(rows)

    def digest(self) -> str:
        """A SHA-256 of the whole content."""
        digest = hashlib.sha256()
        for _, parts in self.chunks():
            for part in parts:
                digest.update(f"{part.dtype}{part.shape}".encode())
                digest.update(np.ascontiguousarray(part).data)
        return digest.hexdigest()


def in_batches(rows: np.ndarray, size: int, lengths: np.ndarray | None = None) -> list[np.ndarray]:
    """The rows in groups of that size at most, and of one length each."""
    alike = [rows] if lengths is None or size == 1 else [rows[lengths[rows] == n] for n in dict.fromkeys(lengths[rows])]
    return [some[start : start + size] for some in alike for start in range(0, len(some), size)]


def as_array(values: Any, what: str) -> np.ndarray:
    """Numbers as an array, without a copy where there need be none."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        array = values if isinstance(values, np.memmap) else np.asarray(values)
        return array if array.dtype.kind in "biuf" else np.array(array.tolist(), dtype=float)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{what} must be numbers, in rows of one shape ({first_line(error)}). Give an array."
        ) from None


class Array(Source):
    def __init__(self, values: Any, what: str = "The inputs", axes: int = 2) -> None:
        self.array = as_array(values, what)
        if self.array.ndim < axes:
            raise InputError(
                f"{what} have shape {self.array.shape}, but need an axis for the rows and one or more for the "
                "features. For a single column, use reshape(-1, 1)."
            )

    def __len__(self) -> int:
        return len(self.array)

    @property
    def _file(self) -> mmap.mmap | None:
        """The mapping behind the array, if the file holds all that the array does."""
        shared = isinstance(self.array, np.memmap) and self.array.mode in ("r", "r+", "w+")
        return getattr(self.array, "_mmap", None) if shared else None

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        taken = np.asarray(self.array[rows])
        if self._file is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._file.madvise(mmap.MADV_DONTNEED)  # or every page that was read stays in this process's memory
        return [taken.astype(taken.dtype.newbyteorder("="), copy=False)]

    def __reduce__(self) -> tuple[Callable[..., Array], tuple[Any, ...]]:
        """A memory map travels to a worker as its place in the file."""
        array: Any = self.array
        if self._file is None or array.filename is None:
            return Array, (np.asarray(array), "", 1)
        mapped_from = array.offset - array.offset % mmap.ALLOCATIONGRANULARITY
        start = mapped_from + array.ctypes.data - np.frombuffer(self._file, np.uint8).ctypes.data
        return _reopen, (array.filename, array.shape, array.dtype, start, array.strides)


def _reopen(path: str, shape: tuple[int, ...], dtype: np.dtype, start: int, strides: tuple[int, ...]) -> Array:
    whole = np.memmap(path, np.uint8, "r")
    first = whole[start : start + dtype.itemsize].view(dtype)
    return Array(np.lib.stride_tricks.as_strided(first, shape, strides, subok=True, writeable=False), axes=1)


class Table(Source):
    """A DataFrame. Its columns need to be numbers only when a PyTorch model reads them."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame.rename(columns=str)
        self.original_names = list(frame.columns)
        if self.frame.columns.has_duplicates:
            twice = self.frame.columns[self.frame.columns.duplicated()]
            raise InputError(f"The table has several columns named {listing(twice)}. Give each its own name.")

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def _numbers(self) -> np.ndarray:
        words = [name for name, column in self.frame.items() if not _numeric(column)]
        if words:
            example = next(
                iter(self.frame[words[0]][pd.to_numeric(self.frame[words[0]], "coerce").isna()].dropna()), ""
            )
            raise InputError(
                f"Columns {listing(words)} are not numbers{f' (one value is {example!r})' if example else ''}. Encode "
                "them as the model expects, name them in `sensitive`, or list the model's columns in `inputs`."
            )
        whole = all(isinstance(dtype, np.dtype) and dtype.kind in "biu" for dtype in self.frame.dtypes)
        single = all(dtype in (np.float32, np.bool) for dtype in self.frame.dtypes)
        return self.frame.to_numpy(np.int64) if whole else self.frame.astype(np.float32 if single else float).to_numpy()

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        return [np.ascontiguousarray(self._numbers[rows])]

    def digest(self) -> str:
        hashes = pd.util.hash_pandas_object(self.frame, index=False).to_numpy()
        return hashlib.sha256(repr(list(self.frame.columns)).encode() + hashes.tobytes()).hexdigest()


def by_name(header: Sequence[Any], wanted: Sequence[Any]) -> list[int] | slice:
    """The positions that put columns in the wanted order, if they have just those names."""
    have, need = list(map(str, header)), list(map(str, wanted))
    return [have.index(name) for name in need] if have and sorted(have) == sorted(need) else slice(None)


def _numeric(column: pd.Series) -> bool:
    values = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    kinds = ("floating", "integer", "mixed-integer-float", "boolean", "decimal", "empty")
    return pd.api.types.infer_dtype(values) in kinds


class Several(Source):
    """The inputs of a model that takes more than one."""

    def __init__(self, sources: Sequence[Source], keys: Sequence[str] = ()) -> None:
        self.sources, self.keys = list(sources), tuple(keys) or None
        lengths = [len(source) for source in sources]
        if len(set(lengths)) > 1:
            raise InputError(
                f"The inputs have {lengths} rows. Give each one row for each sample, padded to one length. "
                "What all rows share, such as one graph's edges, belongs in the model as a buffer."
            )

    def __len__(self) -> int:
        return len(self.sources[0])

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        return [part for source in self.sources for part in source.read(rows)]

    def digest(self) -> str:
        return hashlib.sha256("".join([*(self.keys or ()), *(s.digest() for s in self.sources)]).encode()).hexdigest()


class TorchRows(Source):
    """A torch Dataset or DataLoader of `input` or `(input, label)`, in the Dataset's order even if it is shuffled."""

    def __init__(self, data: Any) -> None:
        self.collate, self.items = default_collate, data
        indices = None
        if isinstance(data, DataLoader):
            if data.batch_sampler is None:
                raise InputError("This DataLoader has batch_size=None. Give it a batch size, or pass its Dataset.")
            self.collate, self.items = data.collate_fn, data.dataset
            if isinstance(data.sampler, SubsetRandomSampler):
                indices = sorted(data.sampler.indices)
            elif isinstance(data.sampler, list | range | np.ndarray):
                indices = list(data.sampler)
        if isinstance(self.items, IterableDataset):
            self.items = list(self.items)  # it cannot be read twice or out of order
        self.indices = np.arange(len(self.items)) if indices is None else np.array(indices)
        first = np.arange(min(8, len(self)))
        if len(first) and isinstance(inputs := self._collated(first[:1])[0], Mapping):
            self.keys = tuple(inputs)
        if len(first) and not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*map(self.read, [first] * 2))):
            raise InputError("The Dataset gives other values each time that it is read. Remove its random transforms.")

    def __len__(self) -> int:
        return len(self.indices)

    def _collated(self, rows: np.ndarray) -> tuple[Any, Any]:
        batch = self.collate([self.items[index] for index in self.indices[rows].tolist()])
        if isinstance(batch, Mapping) and "labels" in batch:  # as Hugging Face's collators have them
            batch = {name: values for name, values in batch.items() if name != "labels"}, batch["labels"]
        batch = list(batch) if isinstance(batch, list | tuple) else [batch]
        if len(batch) > 2:
            raise InputError(
                "Each item of the Dataset must be `input` or `(input, label)`, with a tuple or a dict as the input of "
                "a model that takes several. Pass masks and groups to `mlflow_xai.dataset` by name."
            )
        return batch[0], batch[1] if len(batch) == 2 else None

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        inputs = self._collated(rows)[0]
        inputs = list(inputs.values()) if isinstance(inputs, Mapping) else inputs
        parts = inputs if isinstance(inputs, list | tuple) else [inputs]
        return [as_array(part, "The Dataset's inputs") for part in parts]

    def labels(self) -> np.ndarray | None:
        if not len(self) or self._collated(np.arange(1))[1] is None:
            return None
        return np.concatenate([np.asarray(self._collated(rows)[1]) for rows in self.batches(np.arange(len(self)), 64)])
