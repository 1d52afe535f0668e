"""Saves finished work that an error or a signal would lose."""

import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mlflow_xai.core.errors import first_line
from mlflow_xai.results import Results


class Terminated(BaseException):
    """SIGTERM, which would otherwise end the process with no chance to save."""


@dataclass
class Rescue:
    results: Results | None


@contextmanager
def rescuing(results: Results | None = None) -> Iterator[Rescue]:
    """Whatever ends the block early goes on, once the rescue's `results` are saved and the user knows where."""
    rescue = Rescue(results)
    with _catching_sigterm():
        try:
            yield rescue
        except BaseException as error:
            if rescue.results is not None:
                where = _save(rescue.results)
                print("xai:", *filter(None, [rescue.results.partial, where]), file=sys.stderr, flush=True)
                error.add_note(where)
            raise


@contextmanager
def _catching_sigterm() -> Iterator[None]:
    """The process still ends by the signal, afterwards. A handler of the caller's own is left in place."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        raise Terminated

    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


def _save(results: Results) -> str:
    from mlflow_xai import storage

    failures = []
    for root in filter(None, [results.run.options["cache_dir"], ".", tempfile.gettempdir()]):
        try:
            Path(root).mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix="xai-saved-", dir=root)).absolute()
            storage.write_numbers(results, folder)
        except OSError as error:
            failures.append(first_line(error))
            continue
        where = f"The finished work is saved in {folder}. Open it with mlflow_xai.load, and log it with mlflow_xai.log."
        try:
            storage.write_pictures(results, folder)
        except (Exception, KeyboardInterrupt, Terminated) as error:  # drawing may be the very thing that failed
            return f"{where} It has the numbers, but not all pictures ({first_line(error)})."
        return where
    return f"The finished work could not be saved: {'; '.join(failures)}."
