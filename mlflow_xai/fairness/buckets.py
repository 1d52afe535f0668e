"""Means by group, summed within secret buckets of rows, so that two runs can be paired without storing any row."""

import base64
import hashlib
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import special

from mlflow_xai.core.results import Row
from mlflow_xai.core.statistics import ALPHA
from mlflow_xai.fairness.resampling import divide

MOST_BUCKETS = 100


@dataclass(frozen=True)
class Secret:
    """A key that only one who holds the whole label and group columns can make. It is stored nowhere."""

    key: bytes

    @classmethod
    def of(cls, labels: np.ndarray | None, groups: Mapping[str, pd.Categorical]) -> Secret:
        # It hashes the columns themselves, behind a prefix, because their plain digests are stored.
        key = hashlib.sha256(b"mlflow-xai buckets")
        for column in ([] if labels is None else [labels]) + [groups[name].codes for name in sorted(groups)]:
            numbers = column if column.dtype.kind in "biuf" else pd.factorize(column.ravel())[0]
            key.update(np.ascontiguousarray(numbers).data)
        return cls(key.digest())

    def derived(self, purpose: str) -> bytes:
        return hashlib.blake2b(purpose.encode(errors="backslashreplace"), key=self.key, digest_size=16).digest()

    def generator(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(int.from_bytes(self.derived(purpose)))


@dataclass(frozen=True)
class BucketMeans:
    """What a run stores of one attribute, or of the model, for comparisons."""

    pairing: str
    """Equal in two runs if their buckets are the same."""
    columns: list[str]
    values: np.ndarray
    """(groups, columns): the means."""
    deviations: np.ndarray
    """(buckets, groups, columns): how far each bucket pulls each mean."""
    weights: np.ndarray
    """(groups,): the summed weights."""
    units: np.ndarray
    """(groups,): how many equal buckets the group's own are worth."""
    sets_gaps: dict[str, np.ndarray]
    """For each rate, the groups that take part in its gaps."""
    pair: tuple[int, int] | None

    def estimate(self, column: str) -> tuple[float, float, float]:
        """The first group's mean in that column, and the ends of its 95% interval."""
        place, units = self.columns.index(column), self.units[0]
        error = np.linalg.norm(self.deviations[:, 0, place]) * np.sqrt(units / (units - 1)) if units > 1.5 else np.nan
        value, reach = self.values[0, place], special.stdtrit(units - 1, 1 - ALPHA / 2) * error
        return value, value - reach, value + reach

    def stored(self) -> Row:
        packed = base64.b64encode(zlib.compress(self.deviations.astype("<f4").tobytes()))
        return vars(self) | {"deviations": packed.decode()}

    @classmethod
    def read(cls, row: Row) -> BucketMeans:
        values, weights, units = (np.array(row[name], dtype=float) for name in ("values", "weights", "units"))
        flat = np.frombuffer(zlib.decompress(base64.b64decode(row["deviations"])), "<f4")
        sets_gaps = {rate: np.array(groups) for rate, groups in row["sets_gaps"].items()}
        deviations = flat.reshape(-1, *values.shape).astype(float)
        return cls(row["pairing"], row["columns"], values, deviations, weights, units, sets_gaps, row["pair"])


@dataclass(frozen=True)
class Buckets:
    secret: Secret
    count: int
    codes: np.ndarray
    """Each row's bucket. A cluster's rows share one."""

    @classmethod
    def of(cls, secret: Secret, size: int, clusters: np.ndarray | None) -> Buckets:
        units, generator = size if clusters is None else int(clusters.max()) + 1, secret.generator("rows")
        count = min(units, MOST_BUCKETS)
        # A shuffle fills the buckets evenly, which matters for few rows, and is slow for many.
        codes = generator.permutation(units) % count if units < 100 * count else generator.integers(count, size=units)
        return cls(secret, count, codes if clusters is None else codes[clusters])

    def at(self, rows: np.ndarray) -> Buckets:
        return replace(self, codes=self.codes[rows])

    def sums(self, kinds: np.ndarray | int, count: int, values: np.ndarray | None) -> np.ndarray:
        """(buckets, kinds): the sums of the rows' values, or else the numbers of rows."""
        return np.bincount(self.codes * count + kinds, values, self.count * count).reshape(self.count, count)

    def means(self, names: Iterable[str], sizes: np.ndarray, sums: Mapping[str, np.ndarray]) -> BucketMeans:
        """From the (buckets, groups) of the weights, and of each column's weighted values. `names` say whose they are.

        A bucket may hold a single row of a group, so the buckets are mixed by a secret rotation. That keeps all
        variances, and the covariances with another run of the same secret, which are all that a comparison reads.
        """
        table, weights, purpose = np.stack(list(sums.values()), axis=-1), sizes.sum(0), repr([self.count, *names])
        values = divide(table.sum(0), weights[:, None])
        deviations = np.nan_to_num(divide(table - sizes[..., None] * values, weights[:, None]))
        rotation, triangle = np.linalg.qr(self.secret.generator(f"rotation {purpose}").normal(size=[self.count] * 2))
        deviations = np.tensordot(rotation * np.sign(triangle.diagonal()), deviations, 1)
        pairing, units = self.secret.derived(f"pairing {purpose}").hex(), divide(weights**2, (sizes**2).sum(0))
        return BucketMeans(pairing, list(sums), values, deviations, weights, units, {}, None)
