"""Finds the subclasses that a package's modules define, so that a new one needs no entry in any list."""

import pkgutil
from functools import cache
from importlib import import_module


@cache
def subclasses[T](base: type[T]) -> list[type[T]]:
    """The subclasses in the package of `base`, each before the class that it specialises."""
    package = import_module(base.__module__.rpartition(".")[0])
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        import_module(module.name)

    def below(kind: type[T]) -> list[type[T]]:
        children = sorted(kind.__subclasses__(), key=lambda child: child.__qualname__)
        return [found for child in children for found in (*below(child), child)]

    return below(base)
