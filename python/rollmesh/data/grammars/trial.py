"""Compiles each new grammar in a process of its own first, where a failure harms nothing.

A short grammar can overflow llguidance's stack, as a long chain of rules does, or keep it busy for
minutes. This file is also that process's script, so it imports nothing of Rollmesh.
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

MAX_CPU_SECONDS = 2
_STACK_BYTES = 2**21  # a quarter of what a worker's threads have


class GrammarError(Exception):
    """llguidance cannot use a grammar or a tokenizer."""


class TrialCompiler:
    """Threads may share it. Its process starts when it is needed, and ends with it."""

    def __init__(
        self, tokenizer: str, vocabulary: int, end_ids: Sequence[int], added_ids: Sequence[int]
    ) -> None:
        """`tokenizer` is the content of a tokenizer.json."""
        self._setup = [tokenizer, vocabulary, list(end_ids), list(added_ids)]
        self._lock = threading.Lock()
        self.special_ids = self._start()  # the added ids that llguidance never matches as text

    def compile(self, lark: str, answer: str | None) -> str:
        """Returns the grammar in which `lark` may refer to `answer`, in Lark or GBNF."""
        with self._lock:
            if self._process.poll() is not None:
                self._stop()
                self._start()
            return str(self._ask([lark, answer]))

    def _start(self) -> list[int]:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C is for the parent
        )
        self._stop = weakref.finalize(self, _stop, self._process)
        return list(self._ask(self._setup))

    def _ask(self, request: list[Any]) -> Any:
        process = self._process
        assert process.stdin
        assert process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=process.stdin, flush=True)
        if line := process.stdout.readline():
            value, fault = json.loads(line)
            if fault:
                raise GrammarError(fault)
            return value
        faults = {
            -signal.SIGPROF: f"it takes over {MAX_CPU_SECONDS} s to compile",
            -signal.SIGSEGV: "its rules or references form too long a chain",
        }
        status = process.wait()
        raise GrammarError(faults.get(status, f"llguidance's process ended with status {status}"))


def _stop(process: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


def _serve() -> None:
    import llguidance

    text, vocabulary, end_ids, added_ids = json.loads(input())
    try:
        tokenizer = llguidance.LLTokenizer(text, n_vocab=vocabulary, eos_token=end_ids)
    except ValueError as error:
        _reply(None, str(error))
        return
    _reply([each for each in added_ids if each < vocabulary and tokenizer.is_special_token(each)])
    for line in sys.stdin:
        # The timer's signal ends the process. It counts processor time, which load does not change.
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        grammar, fault = _compile(tokenizer, *json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        _reply(grammar, fault)


def _compile(tokenizer: Any, lark: str, answer: str | None) -> tuple[str, str]:
    import llguidance
    from llguidance.gbnf_to_lark import any_to_lark

    grammars = [{"lark_grammar": lark}]
    if answer is not None:
        try:
            grammars.append({"name": "answer", "lark_grammar": any_to_lark(answer)})
        except Exception as error:  # the converter raises plain exceptions
            return "", str(error) or "it is neither Lark nor GBNF"
    grammar = json.dumps({"grammars": grammars})
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
    matcher.compute_bitmask()
    return grammar, matcher.get_error().replace("NoExtensionBias", "no text matches it")


def _reply(value: object, fault: str = "") -> None:
    print(json.dumps([value, fault]), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    server = threading.Thread(target=_serve)
    server.start()
    server.join()
