"""The two ways in which work is refused: bad input, and a need that is not met."""

import difflib
import platform
import re
from collections.abc import Iterable
from enum import StrEnum
from urllib.parse import unquote

_PASSWORD = re.compile(
    r"(?P<before>\w://?[^/\s:]*:)(?P<password>(?:(?!://)\S)+)(?=@)"
    r"|(?P<key>(?:[?&;]|%3B)[\w-]*(?:password|passwd|pwd|secret|token|sig|signature)(?:=|%3D))[^\s&;'\")]+",
    re.IGNORECASE,
)


def without_passwords(text: str) -> str:
    """The text with *** for the password of each URI in it."""
    # A library that splits a URI in the wrong place quotes a piece of the password as a host or a port.
    passwords = [match["password"] for match in _PASSWORD.finditer(text) if match["password"]]
    pieces = {piece for password in passwords for piece in (unquote(password), *re.split("[/@:?#]", password))}
    text = _PASSWORD.sub(r"\g<before>\g<key>***", text)
    for piece in sorted(pieces - {"", "***"}, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)", "***", text, flags=re.IGNORECASE)
    return text


class InputError(ValueError):
    """The data, the model or an option cannot be used. The message names the cause and the remedy."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_passwords(arg) if type(arg) is str else arg for arg in args))


class Need(StrEnum):
    """What a metric or an explainer cannot do without. It is also the kind of a skip."""

    MODEL = "model"
    EXPLAINER = "explainer"
    MASKS = "masks"
    CLASSES = "classes"
    THREE_CLASSES = "three_classes"
    GRID = "grid"
    SPATIAL = "spatial"
    IMAGE = "image"
    CONTINUOUS = "continuous"
    NO_CODES = "no_codes"
    BASELINE = "baseline"
    GRADIENTS = "gradients"
    LAYERS = "layers"
    WEIGHTS = "weights"
    LABELS = "labels"
    FAVORABLE_LABEL = "favorable_label"
    GROUPS = "groups"
    DEFINED = "defined"
    SUPPORT = "support"


class Skip(InputError):
    """Something cannot be computed rightly here. `evaluate` lists it and goes on; `explain` raises it."""

    def __init__(self, need: Need, reason: str, remedy: str) -> None:
        super().__init__(need, reason, remedy)
        self.need, self.reason, self.remedy = need, reason, remedy

    def __str__(self) -> str:
        return f"{self.reason} {self.remedy}"

    def row(self, metric: str, explainer: str = "", attribute: str = "") -> dict[str, str]:
        """This skip as a row of `Results.skipped`."""
        where = {"explainer": explainer, "metric": metric, "attribute": attribute}
        return where | {"need": str(self.need), "reason": self.reason, "remedy": self.remedy}


def listing(values: Iterable[object], most: int = 12) -> str:
    """The values, quoted and cut short, for a message."""
    shown = [repr(value.item() if hasattr(value, "item") else value) for value in values]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def unknown(what: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that does not exist. It suggests the nearest one and lists the rest."""
    known = list(known)
    folded = {str(candidate).casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    hint = f" Did you mean {listing([folded[nearest[0]]])}?" if nearest else ""
    choices = f"Choose from: {listing(known, 50)}." if known else "There are none to choose from."
    return InputError(f"Unknown {what} {name!r}.{hint} {choices}")


def foreign_bytecode(origin: str) -> InputError:
    """The error for a model that was pickled with another Python's bytecode, which this one would crash on."""
    return InputError(
        f"The model was pickled with the bytecode of {origin}, which Python {platform.python_version()} cannot run. "
        f"Load it with {origin} and log it anew as pt2, with mlflow.pytorch.log_model(model, input_example=rows[:2]), "
        "or move its classes and functions into a module that you pass as `code_paths`."
    )


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = without_passwords(str(error)).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:300]}"


def stopped_by(error: BaseException) -> str:
    """Why a run is partial. It gives an error's type alone, since its message may quote the data."""
    return f"Stopped by an error ({type(error).__name__})" if isinstance(error, Exception) else "Interrupted"
