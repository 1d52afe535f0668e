"""Users' names as parts of metric keys and file names."""

import hashlib
import re

_LONGEST = 48
_MARK = re.compile(r"-[0-9a-f]{8}$")


def safe(name: object) -> str:
    """The name itself if MLflow and every file system take it, else a likeness with a hash that keeps it apart."""
    text = str(name)
    likeness = re.sub(r"[^\w.\- ]+", "_", text).strip(". ").encode()[:_LONGEST].decode(errors="ignore")
    if likeness == text and text and not _MARK.search(text):
        return text
    return f"{likeness[:32]}-{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}"


def key(*parts: object) -> str:
    """A metric key with one folder for each part."""
    return "/".join(map(safe, parts))
