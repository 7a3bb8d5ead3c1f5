"""Exceptions that the command line reports as a message and an exit code, without a traceback."""

from collections.abc import Iterable


class PsimError(RuntimeError):
    """A run could not be completed. This is the base class of all errors that psim reports."""

    exit_code = 1


class BadInput(PsimError, ValueError):
    """An option or an input file is invalid. The message gives the cause and how to correct it."""

    exit_code = 2


class RunStoppedError(PsimError):
    """A run was stopped early by a signal or by its time limit."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def find_closest_name(unknown_name: str, valid_names: Iterable[str]) -> str | None:
    """Return the valid name of which `unknown_name` is probably a misspelling, if there is one."""
    from difflib import get_close_matches

    return next(iter(get_close_matches(unknown_name, valid_names, n=1)), None)


def format_suggestion(
    unknown_name: str, valid_names: Iterable[str], max_listed: int | None = None
) -> str:
    """Return the hint that ends an error message about `unknown_name`.

    The hint proposes the closest valid name. If none is close, it lists the valid names, or only
    the first `max_listed` of them.
    """
    names = list(valid_names)
    if closest_name := find_closest_name(unknown_name, names):
        return f"did you mean {closest_name}?"
    if max_listed and len(names) > max_listed:
        names[max_listed:] = [f"or {len(names) - max_listed} more, which --help lists"]
    return f"choose from {', '.join(names)}" if names else "there are none to choose from"
