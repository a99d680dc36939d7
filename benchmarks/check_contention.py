"""Times the benchmark step alone and beside one busy process, and prints a table."""

import subprocess
import sys

import workload
from compare import Result, print_table, time_steps


def main() -> None:
    parser = workload.make_parser(__doc__, steps=3)
    args = parser.parse_args()

    def time_step(name: str) -> Result:
        flags = workload.list_flags(args)
        return time_steps(name, "step_rollmesh.py", "--steps", args.steps, *flags)

    alone = time_step("alone")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            beside = time_step("beside a busy process")
        finally:
            busy.kill()
    print_table(
        "The step | Seconds | Generating | Time against alone",
        [
            f"{each.name} | {each.seconds:.1f} | {each.figures['generate_seconds']:.1f} | "
            f"{each.seconds_per_token / alone.seconds_per_token:.2f}x"
            for each in (alone, beside)
        ],
    )


if __name__ == "__main__":
    main()
