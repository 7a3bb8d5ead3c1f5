"""A cache of the solver's evaluations for one model, so that a slow theory can be resumed.

The solver is deterministic. After a resume it therefore repeats the same evaluations in the same
order, and those that a checkpoint has restored cost almost nothing.
"""

import hashlib
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..arrays import Array

# Caching starts after this time, so that a fast theory does not pay for the hashing.
_CACHING_DELAY_SECONDS = 0.3
# The limit on the total length of the cached arrays, which keeps checkpoints small.
_MAX_SCALAR_COUNT = 10**7
_DIGEST_BYTES = 16


class SolverCancelled(Exception):
    """Raised inside a solver to abort it, once its cache's `is_cancelled` is set."""


class EvaluationCache:
    """Memoises one-dimensional arrays in a form that a checkpoint can store.

    Attributes:
        entries: the cached arrays, by the digest of their key.
        is_cancelled: another thread sets this to abort the solver at its next evaluation.
    """

    def __init__(self) -> None:
        self.entries: dict[bytes, Array] = {}
        self.is_cancelled = False
        self._start_time = time.monotonic()
        self._scalar_count = 0

    def get_or_compute(self, key: tuple[object, ...], compute: Callable[[], Array]) -> Array:
        """Return a copy of the array that is cached for `key`, or else the result of `compute`.

        Args:
            key: arrays, numbers and strings that determine the result.
            compute: returns a one-dimensional array.

        Raises:
            SolverCancelled: if `is_cancelled` is set.
        """
        if self.is_cancelled:
            raise SolverCancelled
        if not self.entries and time.monotonic() < self._start_time + _CACHING_DELAY_SECONDS:
            return compute()
        items = [item.tobytes() if isinstance(item, np.ndarray) else item for item in key]
        digest = hashlib.blake2b(repr(items).encode(), digest_size=_DIGEST_BYTES).digest()
        value = self.entries.get(digest)
        if value is None:
            value = compute()
            if self._scalar_count < _MAX_SCALAR_COUNT:
                self.entries[digest] = value.copy()
                self._scalar_count += value.size
        return value.copy()

    def get_state(self) -> dict[str, NDArray[np.generic]]:
        """Return the entries as named arrays for a checkpoint. The solver may run meanwhile."""
        entries = self.entries.copy()
        return {
            "keys": np.frombuffer(b"".join(entries), np.uint8).reshape(-1, _DIGEST_BYTES),
            "ends": np.cumsum([len(value) for value in entries.values()], dtype=np.int64),
            "answers": np.concatenate([np.zeros(0), *entries.values()]),
        }

    def restore_state(self, read_array: Callable[[str], NDArray[np.generic]]) -> None:
        """Restore the entries from the arrays of `get_state`, which `read_array` reads by name."""
        concatenated = read_array("answers").astype(float)
        # The last element of the split is empty, and has no digest.
        values = np.split(concatenated, read_array("ends").astype(np.int64))[:-1]
        digests = [row.tobytes() for row in read_array("keys")]
        self.entries = dict(zip(digests, values, strict=True))
        self._scalar_count = len(concatenated)
