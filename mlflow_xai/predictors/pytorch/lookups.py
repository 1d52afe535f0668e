"""The calls that look codes up in a table of vectors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mlflow_xai.predictors.pytorch.calls import Interceptor

LOOKUPS = frozenset({"embedding", "embedding_bag"})


class Lookup(NamedTuple):
    """The arguments of `embedding` or `embedding_bag`, which `torch.nn.functional` and ATen take in another order."""

    name: str
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def _codes_first(self) -> bool:
        return self.function in (functional.embedding, functional.embedding_bag)

    @property
    def codes(self) -> Tensor:
        return self.args[not self._codes_first]

    @property
    def table(self) -> Tensor:
        return self.args[self._codes_first]

    @property
    def _padding_place(self) -> int:
        return 2 if self.name == "embedding" else 8

    @property
    def padding_id(self) -> int | None:
        place = self._padding_place
        found = self.kwargs.get("padding_idx", self.args[place] if len(self.args) > place else None)
        return None if found is None or (found < 0 and not self._codes_first) else found % len(self.table)

    def run(self, codes: Tensor, table: Tensor, padding_id: int | None = None) -> Any:
        """The same call on other codes and another table."""
        args, kwargs = [*((codes, table) if self._codes_first else (table, codes)), *self.args[2:]], self.kwargs
        if padding_id is not None and len(args) > self._padding_place:
            args[self._padding_place] = padding_id
        elif padding_id is not None:
            kwargs = kwargs | {"padding_idx": padding_id}
        return self.function(*args, **kwargs)

    def vectors(self) -> Tensor:
        """(*codes.shape, width): what is looked up, before a bag is summed."""
        return self.run(self.codes, self.table) if self.name == "embedding" else self.table[self.codes]

    def from_vectors(self, vectors: Tensor) -> Any:
        """What the call gives if those are the vectors that are looked up."""
        if self.name == "embedding":
            return vectors
        codes = torch.arange(self.codes.numel(), device=vectors.device, dtype=self.codes.dtype).view(self.codes.shape)
        table = functional.pad(vectors.flatten(0, -2), (0, 0, 0, 1))
        if self.padding_id is None:
            return self.run(codes, table)
        return self.run(codes.masked_fill(self.codes == self.padding_id, len(table) - 1), table, len(table) - 1)


class CodesAsFloats(Interceptor):
    names = LOOKUPS

    def on_call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        lookup = Lookup(name, function, args, kwargs)
        return lookup.run(
            lookup.codes.round().long() if lookup.codes.is_floating_point() else lookup.codes, lookup.table
        )
