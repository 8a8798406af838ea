"""The ways in which a job ends early."""

import errno
import sys
from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input. The message is one line that names the cause and the fix."""


class Diverged(Exception):
    """The loss is no longer finite."""


class Interrupted(BaseException):
    """A signal or a time limit. Not a KeyboardInterrupt, which Lightning would turn into an exit."""


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    """Refuse the dotted `key`, suggesting the nearest of the names that its section has."""
    section, dot, name = key.rpartition(".")
    names = sorted(known)
    if nearest := get_close_matches(name, names, n=1):
        return UserError(f"Unknown key '{key}'. Did you mean '{section}{dot}{nearest[0]}'?")
    return UserError(f"Unknown key '{key}'. Remove it; --help lists the keys.")


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def full_disk(
    error: BaseException | None, fix: str = " and try again; a run goes on from its last checkpoint with resume="
) -> str | None:
    """A plain message, if a full disk is behind the error. Libraries hide that cause behind one of their own."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full. Free some space{fix}."
    return full_disk(error.__context__, fix) if error else None


def say(topic: str, *notes: str) -> None:
    """One line for the user, if there are notes. It goes to standard error: standard output holds only results."""
    if notes:
        print(f"{topic:<8}{'; '.join(notes)}", file=sys.stderr)
