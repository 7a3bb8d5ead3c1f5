"""The versions of installed packages, without importing those packages."""

from functools import cache


@cache
def get_package_version(name: str) -> str:
    """Return the version of the installed distribution `name`."""
    import importlib.metadata

    return importlib.metadata.version(name)
