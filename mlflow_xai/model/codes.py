"""Columns that a model reads as codes. Their gradient is exactly 0, however much they matter."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mlflow_xai.model.calls import Replace, Watch
from mlflow_xai.model.network import Network

_EMBEDDING = frozenset({"embedding"})


@dataclass(frozen=True)
class Embedded:
    """Where codes enter embeddings, so that gradient methods can attribute there."""

    shapes: dict[int, tuple[int, ...]]
    """An embedding call's place in the forward pass, to the shape of its output for one row."""
    owners: Tensor
    """The column behind each element of those outputs; the number of columns where there is none."""

    def lift(self, network: Network, inputs: Tensor) -> Tensor:
        """The inputs, followed by their embeddings."""
        outputs = _lookups(network, inputs)
        return torch.cat([inputs, *(outputs[place][: len(inputs)].flatten(1) for place in self.shapes)], dim=1)

    def lower(self, lifted: Tensor) -> Tensor:
        """Attributions of lifted inputs, with each embedding's summed into its column."""
        own, embedded = lifted.split([lifted.shape[1] - len(self.owners), len(self.owners)], dim=1)
        return nn.functional.pad(own, (0, 1)).index_add_(1, self.owners.to(own.device), embedded)[:, :-1]


class Lifted(nn.Module):
    """A network that takes its embeddings from its lifted input."""

    def __init__(self, network: Network, embedded: Embedded) -> None:
        super().__init__()
        self.network, self.embedded = network, embedded

    def forward(self, lifted: Tensor) -> Tensor:
        most = self.network.calling.most
        return torch.cat([self._scores(part) for part in lifted.split(most or len(lifted))])

    def _scores(self, lifted: Tensor) -> Tensor:
        sizes = [math.prod(shape) for shape in self.embedded.shapes.values()]
        inputs, *pieces = lifted.split([lifted.shape[1] - sum(sizes), *sizes], dim=1)
        given, places = dict(zip(self.embedded.shapes, pieces)), iter(range(10**9))

        def lookup(function, *args, **kwargs) -> Tensor:  # type: ignore[no-untyped-def]
            found, piece = function(*args, **kwargs), given.get(next(places))
            if piece is None:
                return found
            return torch.cat([piece.reshape(-1, *found.shape[1:]).to(found.dtype), found[len(piece) :]])

        with Replace({"embedding": lookup}):
            return self.network(inputs)


def _lookups(network: Network, inputs: Tensor) -> list[Tensor]:
    calls = []
    for part in inputs.split(network.calling.most or len(inputs)):
        with Watch(_EMBEDDING) as watch:
            network(part)
        calls.append([call.result for call in watch.calls])
    return [torch.cat([torch.atleast_2d(output) for output in outputs]) for outputs in zip(*calls)]


def find_codes(
    network: Network, probe: Tensor, columns: list[int], low: Tensor, high: Tensor
) -> tuple[list[int], Embedded | None]:
    """Those of these gradient-free columns that do move the output, and the embeddings that they feed."""
    codes: list[int] = []
    owners: dict[int, Tensor] = {}
    for column in columns:
        ends = probe.expand(2, *probe.shape).clone()
        ends[0, :, column], ends[1, :, column] = low[column], high[column]
        for place, (first, second) in enumerate(zip(_lookups(network, ends[0]), _lookups(network, ends[1]))):
            if len(first) >= len(probe) and first.shape == second.shape and not torch.equal(first, second):
                owner = owners.setdefault(place, torch.full_like(first[0], probe.shape[1], dtype=torch.long))
                owner[(first != second).any(0)] = column
        fed = any((owner == column).any() for owner in owners.values())
        if fed or not torch.equal(network(ends[0]), network(ends[1])):
            codes.append(column)
    if not owners:
        return codes, None
    shapes = {place: tuple(owners[place].shape) for place in sorted(owners)}
    return codes, Embedded(shapes, torch.cat([owners[place].flatten() for place in shapes]))
