"""The progress bar, the early estimate of the time, and the time budget."""

import sys
import time
from collections.abc import Iterable, Sequence

from tqdm.auto import tqdm

QUIET_SECONDS = 2
"""Work that is over sooner shows no bar."""
_ESTIMATE_AFTER, _WORTH_AN_ESTIMATE = 8, 60
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"


class OutOfTime(Exception):
    pass


def _tqdm[T](items: Iterable[T] | None, total: float, title: str, shown: bool) -> tqdm:
    pause = 0.2 if sys.stderr.isatty() else 5  # a log file keeps every line
    return tqdm(
        items,
        title,
        total,
        False,
        bar_format=_FORMAT,
        delay=QUIET_SECONDS,
        mininterval=pause,
        smoothing=0,
        disable=not shown,
    )


def bar[T](items: Sequence[T], title: str, shown: bool) -> Iterable[T]:
    return _tqdm(items, len(items), title, shown) if len(items) > 1 else items


class Progress:
    """Counts work in forward passes of the model."""

    def __init__(self, total: float, shown: bool, deadline: float | None, advice: str) -> None:
        self.total, self.deadline, self.started = total, deadline, time.monotonic()
        self.finished = 0.0
        self._advice = advice if shown else ""
        self._bar = _tqdm(None, total, "xai", shown)

    def show(self, under_way: float = 0) -> None:
        done, elapsed = min(self.total, self.finished + under_way), time.monotonic() - self.started
        self._bar.update(max(0, done - self._bar.n))
        if self._advice and elapsed > _ESTIMATE_AFTER and done and elapsed * self.total / done > _WORTH_AN_ESTIMATE:
            whole = tqdm.format_interval(elapsed * self.total / done)
            tqdm.write(f"xai: the whole evaluation will take about {whole}. {self._advice}", file=sys.stderr)
            self._advice = ""

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - time.monotonic()

    def check(self) -> None:
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise OutOfTime

    def close(self) -> None:
        self._bar.close()
