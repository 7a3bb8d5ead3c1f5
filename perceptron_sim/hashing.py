"""A short hash of any value that has a stable repr."""

import hashlib


def compute_digest(value: object) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 hash of `repr(value)`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
