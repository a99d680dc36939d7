"""The errors that reach the user as a message, with no traceback."""

import contextlib
import difflib
import sys
from collections.abc import Iterable, Iterator


class InputError(Exception):
    """Wrong input. The message names the file, row or key, and the remedy."""


class WorkerError(RuntimeError):
    """A worker has failed, died or frozen. The message names it."""


class LostWorkerError(WorkerError):
    """A worker has died, frozen or been cut off, so new workers may well succeed."""


class RewardError(InputError):
    """A reward function that has stopped working."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of the known words."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f"The nearest is `{nearest[0]}`." if nearest else "There are none."


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".:")


@contextlib.contextmanager
def exit_on_faults() -> Iterator[None]:
    """For a command."""
    try:
        # Whatever a library prints is progress; stdout holds the result alone.
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (InputError, WorkerError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt as stop:
        print(str(stop) or "interrupted", file=sys.stderr)
        raise SystemExit(1) from None
