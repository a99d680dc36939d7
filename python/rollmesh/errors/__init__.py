"""Defines the errors that reach the user as a message, and makes such text safe to print."""

import contextlib
import difflib
import re
import sys
import traceback
from collections.abc import Iterable, Iterator

from rollmesh.errors import secrets

# Control characters but for tab and newline, the marks that reorder a line, and halves of
# surrogate pairs, which no stream can encode.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class _MessageError(Exception):
    """Its message may quote a user's or a model's text, and is safe for any program to print."""

    def __str__(self) -> str:
        return printable(super().__str__())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class InputError(_MessageError):
    """Wrong input. The message names the file, row or key, and the remedy."""


class WorkerError(_MessageError, RuntimeError):
    """A worker has failed, died or frozen. The message names it."""


class LostWorkerError(WorkerError):
    """A worker has died, frozen or been cut off, so new workers may well succeed."""


class RewardError(InputError):
    """A reward function that has stopped working."""


def printable(text: str) -> str:
    """Hides secrets, and spells out whatever a terminal would obey, such as `\\x1b`. Line breaks
    and tabs stay."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], secrets.hide(text))


def print_stderr(text: str) -> None:
    """Prints a line on stderr, where no `Progress` is at hand."""
    print(printable(text), file=sys.stderr)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of the known words."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f"The nearest is `{nearest[0]}`." if nearest else "There are none."


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".:")


@contextlib.contextmanager
def exit_on_errors() -> Iterator[None]:
    """For a command."""
    try:
        # Whatever a library prints is progress; stdout holds the result alone.
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (InputError, WorkerError, OSError) as error:
        print_stderr(f"error: {error}")
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt as stop:
        print_stderr(str(stop) or "interrupted")
        raise SystemExit(1) from None
    except Exception:  # a fault of ours or of a library, which may quote the user's text too
        print_stderr(traceback.format_exc().rstrip())
        raise SystemExit(1) from None
