"""One module for each question about a model. Each holds an `Analysis`, which is found by listing this package."""

import importlib
import pkgutil

from mlflow_xai.core.results import Analysis


def kinds() -> list[type[Analysis]]:
    """Every analysis, in the order in which they run."""
    modules = [importlib.import_module(module.name) for module in pkgutil.iter_modules(__path__, f"{__name__}.")]
    found = [
        kind
        for module in modules
        for kind in vars(module).values()
        if isinstance(kind, type) and issubclass(kind, Analysis) and kind.__module__ == module.__name__
    ]
    return sorted(found, key=lambda kind: kind.position)
