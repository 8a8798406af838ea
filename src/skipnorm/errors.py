"""The error that stands for a user's mistake."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input. The message is one line that names the cause and the fix."""


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    """Refuse the dotted `key`, suggesting the nearest of the names that its section has."""
    section, dot, name = key.rpartition(".")
    names = sorted(known)
    if nearest := get_close_matches(name, names, n=1):
        return UserError(f"Unknown key '{key}'. Did you mean '{section}{dot}{nearest[0]}'?")
    return UserError(f"Unknown key '{key}'. Remove it; --help lists the keys.")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
