"""The record that each explainer declares, and one as it is configured."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from mlflow_xai.core.errors import Need
from mlflow_xai.core.parameters import accepts
from mlflow_xai.data.profile import Baseline
from mlflow_xai.explainers.query import Query
from mlflow_xai.model.network import GRADIENT_COST


@dataclass(frozen=True)
class Method:
    """`function(query, [baseline,] **parameters)` gives attributions of the inputs' shape, or with one channel."""

    name: str
    function: Callable[..., Tensor]
    needs: frozenset[Need] = frozenset()
    signed: bool | None = None
    """Whether its sign tells evidence for the target from evidence against. None if that is not known."""
    paper: str = ""
    check: Callable[..., object] | None = None
    """`check(query, **parameters)` raises `Skip` where the method cannot be right."""
    cost: Callable[..., float] = lambda query, **_: GRADIENT_COST
    """`cost(query, **parameters)`: forward passes for one sample, to tell the time left."""
    blocks: Callable[..., Tensor] | None = None
    """`blocks(query, **parameters)` numbers the blocks, in a method that gives each element its block's whole worth."""
    at_inputs: bool = False
    """Whether it reads `query.gradient`, which the pass that scores the inputs can then give."""
    declaring: Callable[..., Any] | None = None
    """The function whose signature holds the parameters, if that is not `function`."""

    @cached_property
    def takes_baseline(self) -> bool:
        return accepts(self.declaring or self.function, "baseline")


METHODS: dict[str, Method] = {}


def method[F: Callable[..., Tensor]](*needs: Need, **declared: Any) -> Callable[[F], F]:
    """Registers a built-in explainer under its function's name."""

    def register(function: F) -> F:
        METHODS[function.__name__] = Method(function.__name__, function, frozenset(needs), **declared)
        return function

    return register


@dataclass(frozen=True)
class Explainer:
    label: str
    method: Method
    parameters: Mapping[str, Any] = field(default_factory=dict)
    baseline: Baseline | None = None

    def raw(self, query: Query) -> Tensor:
        """The attributions as Captum gives them."""
        embedded = query.model.embedded if Need.GRADIENTS in self.method.needs else None
        asked = query.lifted if embedded else query
        reference = [asked.reference(self.baseline)] if self.baseline else []
        found = self.method.function(asked, *reference, **self.parameters)
        return embedded.lower(found) if embedded else found

    def __call__(self, query: Query) -> Tensor:
        """The attributions, with a block's worth shared among its elements so that sums count it once."""
        found = self.raw(query)
        if self.method.blocks is None:
            return found
        blocks = self.method.blocks(query, **self.parameters).expand_as(found[:1])
        return found / blocks.flatten().bincount()[blocks]
