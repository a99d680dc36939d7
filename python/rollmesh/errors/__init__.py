"""Defines the errors that reach the user as a message, and makes such text safe to print."""

import contextlib
import difflib
import re
import sys
import traceback
from collections.abc import Iterable, Iterator

from rollmesh.errors import secrets

# This matches control characters other than tab and newline, Unicode line separators, the marks
# that change text direction, and lone surrogates, which no stream can encode.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class _MessageError(Exception):
    """An error whose message is passed through `printable`, since it may quote untrusted text."""

    def __str__(self) -> str:
        return printable(super().__str__())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class InputError(_MessageError):
    """The user's input is wrong. The message names the file, row or key, and the remedy."""


class WorkerError(_MessageError, RuntimeError):
    """A worker has failed, died or frozen. The message names the worker."""


class LostWorkerError(WorkerError):
    """A worker has died, frozen or lost its connection, so a retry on new workers may succeed."""


class RewardError(InputError):
    """A reward function keeps failing, so the run cannot continue."""


def printable(text: str) -> str:
    """Hides the credentials of URLs in `text`, and escapes control characters such as `\\x1b`.

    Newlines and tabs are kept.
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], secrets.hide(text))


def print_stderr(text: str) -> None:
    """Prints a line safely on stderr. Code that has a `Progress` uses that instead."""
    print(f"{printable(text)}\n", end="", file=sys.stderr)  # one write keeps threads' lines apart


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence for an error message that names the known word closest to `word`."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f"The nearest is `{nearest[0]}`." if nearest else "There are none."


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, for quoting in an error message of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".:")


@contextlib.contextmanager
def exit_on_errors() -> Iterator[secrets.KnownSecrets]:
    """Runs a CLI command's body, and turns an error into a message and an exit status.

    The status is 2 for bad input, and 1 for any other failure. The body adds its settings to the
    object that is yielded, so that their secrets are hidden in the message.
    """
    known = secrets.KnownSecrets()
    try:
        # Whatever a library prints goes to stderr, so that stdout has only the command's result.
        with contextlib.redirect_stdout(sys.stderr):
            yield known
    except (InputError, WorkerError, OSError) as error:
        print_stderr(known.hide(f"error: {error}"))
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt as stop:
        print_stderr(str(stop) or "interrupted")
        raise SystemExit(1) from None
    except Exception:  # a bug, whose traceback may quote a secret too
        print_stderr(known.hide(traceback.format_exc().rstrip()))
        raise SystemExit(1) from None
