"""The flags of `rollmesh serve`."""

import subprocess
import sys

from servers import command


def test_a_wrong_flag_is_named_with_no_traceback(project):
    result = subprocess.run(
        [sys.executable, *command(project.path / "model", "--stages=decode=3-1")],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: --stages has `decode=3-1`.")
