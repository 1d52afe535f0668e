"""Gradients for codes. A code's own gradient is 0 however much it matters, so it is attributed at its embedding."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlflow_xai.inputs.features import Features, tiled
from mlflow_xai.predictors.pytorch.calls import Interceptor
from mlflow_xai.predictors.pytorch.lookups import LOOKUPS, Lookup
from mlflow_xai.predictors.pytorch.network import Network
from mlflow_xai.predictors.pytorch.roles import CodeUse


class _Site(NamedTuple):
    row_axis: int
    owners: Tensor
    """For each code that a row looks up, its place among the elements of the model's inputs, plus 1."""
    width: int


@dataclass(frozen=True)
class Embeddings:
    """A lifted batch is (rows, values): the engine's tensor, followed by the vectors that its codes look up."""

    sites: dict[int, _Site]
    """By the number of lookups that come before each in a pass."""
    shapes: tuple[tuple[int, ...], ...]
    """Of the model's inputs, without the rows."""

    @classmethod
    def at(cls, uses: Sequence[CodeUse], arguments: Sequence[Tensor]) -> Embeddings | None:
        """At those of the lookups in which each row has the same elements looked up."""
        rows, size = len(arguments[0]), sum(part[0].numel() for part in arguments)
        sites = {}
        for use in uses:
            for axis in range(use.origins.ndim) if use.lookup and not use.origins.numel() % rows else ():
                origins = use.origins.movedim(axis, 0).reshape(rows, -1)
                own = torch.where(origins > 0, origins - size * torch.arange(rows).to(origins)[:, None], 0)
                if (own == own[0]).all() and use.lookup:
                    sites[use.place] = _Site(axis, own[0].cpu(), use.lookup.table.shape[1])
                    break
        return cls(sites, tuple(tuple(part.shape[1:]) for part in arguments)) if sites else None

    @property
    def _sizes(self) -> list[int]:
        return [len(site.owners) * site.width for site in self.sites.values()]

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def vectors(self, network: Network, arguments: Sequence[Tensor]) -> Tensor:
        """(rows, values): what the codes look up. It is NaN for rows that take another way through the model."""
        found = []
        for part in zip(*(values.split(network.convention.most_rows or len(values)) for values in arguments)):
            rows = max(len(part[0]), network.convention.fewest_rows)
            seen: dict[int, Tensor] = {}
            with suppress(_AllSeen):
                network.one_pass(part, partial(_Exchange, self.sites, rows, None, seen))
            missing = {
                p: part[0].new_full((rows, n), torch.nan, dtype=torch.float32)
                for p, n in zip(self.sites, self._sizes)
                if p not in seen
            }
            found.append(torch.cat([(seen | missing)[place] for place in self.sites], dim=1)[: len(part[0])])
        return torch.cat(found)

    def split(self, lifted: Tensor, features: Features) -> tuple[Tensor, Tensor]:
        own, vectors = lifted.split([math.prod(features.shape), self.size], dim=1)
        return own.unflatten(1, features.shape), vectors

    def scores(self, network: Network, arguments: Sequence[Tensor], vectors: Tensor) -> Tensor:
        """The scores when the codes stay as they are, for lengths and masks, but look up these vectors."""
        found = []
        for *part, given in zip(*(v.split(network.convention.most_rows or len(v)) for v in (*arguments, vectors))):
            rows = max(len(given), network.convention.fewest_rows)
            pieces = dict(zip(self.sites, tiled(given, rows).split(self._sizes, dim=1)))
            found.append(network.one_pass(part, partial(_Exchange, self.sites, rows, pieces, {}))[0])
        return network.head.scores(torch.cat(found))

    def lower(self, lifted: Tensor, features: Features) -> Tensor:
        """Attributions of a lifted batch, with each vector's summed into its code."""
        own, vectors = self.split(lifted, features)
        sizes = [math.prod(shape) for shape in self.shapes]
        totals = own.new_zeros(len(own), 1 + sum(sizes))
        for site, piece in zip(self.sites.values(), vectors.split(self._sizes, dim=1)):
            totals.index_add_(1, site.owners.to(own.device), piece.unflatten(1, (-1, site.width)).sum(2))
        parts = [
            part.view(-1, *shape) for part, shape in zip(totals[:, 1:].contiguous().split(sizes, dim=1), self.shapes)
        ]
        return own + features.pack(parts)


class _AllSeen(Exception):
    """Ends a pass whose rest is not needed."""


class _Exchange(Interceptor):
    """Notes the vectors at each site, or puts the given ones in their place."""

    names = LOOKUPS

    def __init__(
        self, sites: dict[int, _Site], rows: int, given: dict[int, Tensor] | None, seen: dict[int, Tensor]
    ) -> None:
        super().__init__()
        self.sites, self.rows, self.given, self.seen, self.place = sites, rows, given, seen, -1

    def on_call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.place += 1
        lookup, site = Lookup(name, function, args, kwargs), self.sites.get(self.place)
        if site is None or (lookup.codes.numel(), lookup.table.shape[1]) != (self.rows * len(site.owners), site.width):
            return function(*args, **kwargs)
        if self.given is None:
            self.seen[self.place] = lookup.vectors().movedim(site.row_axis, 0).reshape(self.rows, -1).clone()
            if len(self.seen) == len(self.sites):
                raise _AllSeen
            return function(*args, **kwargs)
        shape = lookup.codes.movedim(site.row_axis, 0).shape
        vectors = self.given[self.place].reshape(*shape, site.width).movedim(0, site.row_axis)
        return lookup.from_vectors(vectors.to(lookup.table.dtype, copy=True, memory_format=torch.contiguous_format))
