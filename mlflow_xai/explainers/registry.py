"""The record that each explainer declares, and one as it is configured."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from mlflow_xai.core.errors import Need
from mlflow_xai.core.parameters import accepts
from mlflow_xai.explainers.request import Request
from mlflow_xai.inputs.baseline import Baseline
from mlflow_xai.predictors.model import GRADIENT_COST


@dataclass(frozen=True)
class Method:
    """`function(request, [baseline,] **parameters)` gives attributions of the inputs' shape, or with one channel."""

    name: str
    function: Callable[..., Tensor]
    needs: frozenset[Need] = frozenset()
    signed: bool | None = None
    """Whether its sign tells evidence for the target from evidence against. None if that is not known."""
    paper: str = ""
    check: Callable[..., object] | None = None
    """`check(request, **parameters)` raises `Skip` where the method cannot be right."""
    cost: Callable[..., float] = lambda request, **_: GRADIENT_COST
    """`cost(request, **parameters)`: forward passes for one sample, to tell the time left."""
    blocks: Callable[..., Tensor] | None = None
    """`blocks(request, **parameters)` numbers the blocks, if each element gets its block's whole worth."""
    at_inputs: bool = False
    """Whether it reads `request.gradient`, which the pass that scores the inputs can then give."""
    needs_real_rows: bool = False
    """Whether on a table it compares with whole rows of the data, where others start from the means."""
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

    def asked(self, request: Request) -> Request:
        """The request as the method gets it."""
        if self.baseline and self.baseline.background not in (None, request.features.background):
            request = replace(request, features=replace(request.features, background=self.baseline.background))
        return request.for_gradients if Need.GRADIENTS in self.method.needs else request

    def raw(self, request: Request) -> Tensor:
        """The attributions as Captum gives them."""
        asked = self.asked(request)
        reference = [asked.reference(self.baseline)] if self.baseline else []
        found = self.method.function(asked, *reference, **self.parameters)
        return request.features.without_blanks(asked.to_features(found))

    def __call__(self, request: Request) -> Tensor:
        """The attributions, with a block's worth shared among its elements so that sums count it once."""
        found = self.raw(request)
        if self.method.blocks is None:
            return found
        blocks = self.method.blocks(request, **self.parameters).expand_as(found[:1])
        return found / blocks.flatten().bincount()[blocks]
