"""What a run shows on a terminal, and in a log file."""

import concurrent.futures
import contextlib
import functools
import io
import itertools
import os
import re
import sys
import types

import pytest
from rich.live import Live

from rollmesh.system.progress import Progress
from rollmesh.system.time_left import Pace, format_amount, format_duration, format_seconds
from rollmesh.trainer.run_timer import RunTimer


def capture_terminal(monkeypatch, columns, run):
    """Returns all that `run` writes to stderr, which is a pseudo-terminal."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(columns))
    # Frames and the time left must not depend on how fast the run is.
    monkeypatch.setattr(
        "rollmesh.system.progress.Live", functools.partial(Live, auto_refresh=False)
    )
    monkeypatch.setattr(
        "rollmesh.system.progress.Pace", functools.partial(Pace, clock=itertools.count().__next__)
    )
    master, slave = os.openpty()

    def read():
        data = b""
        with contextlib.suppress(OSError), open(master, "rb", buffering=0) as file:
            while chunk := file.read(4096):
                data += chunk
        return re.sub(r"\x1b\[[\d;]*m|\x1b\[\?25[hl]", "", data.decode())

    with concurrent.futures.ThreadPoolExecutor() as pool:
        output = pool.submit(read)
        with open(slave, "w", encoding="utf-8") as terminal, contextlib.redirect_stderr(terminal):
            run()
        return output.result()


def read_screen(output):
    """The lines that stay on the screen, once the cursor has moved up and lines are erased."""
    lines, row = [""], 0
    for piece in re.split(r"(\n|\r|\x1b\[1A|\x1b\[2K)", output):
        if piece in ("\n", "\x1b[1A"):
            row += 1 if piece == "\n" else -1
            lines += [""] * (row == len(lines))
        elif piece != "\r":
            lines[row] = "" if piece == "\x1b[2K" else lines[row] + piece
    return [line for line in lines if line]


def test_a_terminal_keeps_evaluations_and_the_last_step_but_no_line_for_each_step(
    project, monkeypatch
):
    settings = ["steps=12", "loss.kl=0.1", "eval.every=8", f"data.eval={project.path}/rows.jsonl"]
    monkeypatch.setattr(RunTimer, "seconds_left", 500)
    output = capture_terminal(monkeypatch, 120, lambda: project.train(*settings))
    assert re.search(r"training .* 8/12 .* left.*\n.*reward .*KL .*lr ", output)
    screen = read_screen(output)
    kept = [line for line in screen if line.startswith(("step", "held-out", "warning: "))]
    # The tiny model never ends a sample, so step 5 has a warning. The forecast follows step 3.
    assert [line[:10] for line in kept if not line.startswith("warning")] == [
        "held-out r", "step  3/12", "step  5/12", "step  8/12", "held-out r", "step 12/12",
        "held-out r",
    ]  # fmt: skip
    assert "cut off" in screen[screen.index(next(x for x in kept if "step  5" in x)) + 1]
    assert not [line for line in screen if "so far" in line]


def take_steps(progress, metrics):
    with progress.bar("training", 30, 27, forecast=lambda: 7200) as advance:
        for step in (28, 29, 30):
            advance(1)
            progress.show_step({"step": step, **metrics})


def test_a_narrow_terminal_shows_every_field_and_ends_with_the_last_step(monkeypatch):
    metrics = {"epoch": 1.5, "reward": 0.25, "loss": 1, "kl": 0.5, "grad_norm": 2, "lr": 1e-5}
    output = capture_terminal(monkeypatch, 40, lambda: take_steps(Progress(), metrics))
    fields = "epoch 1.50  reward 0.250  loss +1.0000  KL 0.5  grad norm 2  lr 1e-05"
    assert read_screen(output) == [f"step 30/30  {fields}"]
    assert all(output.count(field) > 1 for field in fields.split("  "))


@pytest.mark.parametrize("force_color", ["", "1"])
def test_a_log_file_gets_a_plain_line_for_each_step(monkeypatch, force_color):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", force_color)
    with contextlib.redirect_stderr(io.StringIO()) as log:
        take_steps(Progress(), {"epoch": 2, "divergence": 0.25, "kl": 9, "lr": 0.001})
    assert log.getvalue().splitlines() == [
        "step 28/30  epoch 2.00  KL 0.25  lr 0.001  2 h left",
        "step 29/30  epoch 2.00  KL 0.25  lr 0.001  2 h left",
        "step 30/30  epoch 2.00  KL 0.25  lr 0.001",
    ]


def test_an_evaluation_has_a_line_for_each_part(capsys):
    whole = {"reward": 0.5, "reward_interval": [0.4, 0.6], "reward/accuracy": 1, "rows": 1200}
    Progress().show_evaluation(whole | {"openai/gsm8k/reward": 0.25, "openai/gsm8k/rows": 200})
    assert capsys.readouterr().err.splitlines() == [
        "held-out reward 0.500 (0.400 to 0.600), over 1,200 rows",
        "  openai/gsm8k: reward 0.250, over 200 rows",
    ]


def test_the_time_left_forgets_a_slow_start_and_counts_down():
    now = 0
    pace = Pace(total=120, done=20, clock=lambda: now)
    assert pace.seconds_left is None
    for seconds in (300, 2, 2, 2):
        now += seconds
        pace.advance(1)
    assert pace.seconds_left == 96 * 2
    now += 1
    assert pace.seconds_left == 96 * 2 - 1


def test_a_forecast_replaces_the_extrapolation():
    now, forecast = 0, 50
    pace = Pace(10, 0, lambda: forecast, clock=lambda: now)
    now, forecast = 20, 70
    assert pace.seconds_left == 30
    pace.advance(1)
    assert pace.seconds_left == 70


def test_short_times_and_rates_have_no_exponent():
    seconds = [4.2e-5, 0.0042, 0.42, 27.24, 2100]
    assert " ".join(map(format_seconds, seconds)) == "0.042 ms 4.2 ms 0.42 s 27.2 s 35 min"
    amounts = [0, 20, 999.9, 65321, 1.254e6]
    assert " ".join(map(format_amount, amounts)) == "0 20 1,000 65,300 1.25 million"


def test_durations_are_written_as_people_do():
    seconds = [0.2, 59.7, 200, 1510, 3599, 7500, 47 * 3600, 76 * 3600]
    assert [format_duration(each) for each in seconds] == [
        "1 s", "1 min", "3 min 20 s", "25 min", "1 h", "2 h 5 min", "47 h", "3 days 4 h",
    ]  # fmt: skip


def test_a_notebook_updates_a_steps_line_until_another_line_follows(monkeypatch):
    cell = []

    def display(output, **_):
        cell.append(output)
        return types.SimpleNamespace(update=lambda new, **_: output.update(new))

    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    progress = Progress()
    with progress.bar("training", 5):
        for step in range(1, 6):
            progress.show_step({"step": step, "loss": 1, "step_seconds": 1})
            if step == 3:
                progress.warn("look")
    shown = [each["text/plain"] if isinstance(each, dict) else each.text for each in cell]
    assert re.findall(r"step \d|look", "".join(shown)) == ["step 3", "look", "step 5"]
