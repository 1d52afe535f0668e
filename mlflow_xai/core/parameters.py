"""A metric's or an explainer's parameters, read from its function's signature."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from mlflow_xai.core.errors import InputError, unknown

MOST_REPEATS = 100_000
Count = Annotated[int, Field(ge=1, le=MOST_REPEATS)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Fractions = Annotated[tuple[Fraction, ...], Field(min_length=1, max_length=1000)]


def accepts(function: Callable[..., Any], name: str) -> bool:
    """Whether the function has a parameter of that name."""
    return name in inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


@cache
def declared(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The keyword-only parameters that have defaults."""
    try:
        parameters = inspect.signature(function, eval_str=True).parameters
    except NameError:  # a type that is imported only for the type checker
        parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY and p.default is not p.empty}


def resolve(owner: str, function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Every parameter's value: the given ones checked against their annotations, the rest at their defaults."""
    parameters = declared(function)
    values = {name: parameter.default for name, parameter in parameters.items()}
    for name, value in given.items():
        if name not in parameters:
            raise unknown(f"parameter of {owner}", name, parameters)
        annotation = parameters[name].annotation
        try:
            values[name] = (
                value if annotation is inspect.Parameter.empty else _adapter(annotation).validate_python(value)
            )
        except ValidationError as error:
            raise InputError(f"{owner}: {name}={value!r} is not valid. {error.errors()[0]['msg']}.") from None
    return values


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
