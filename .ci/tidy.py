"""Runs clang-tidy on every C++ file of a build, on all cores. Usage: tidy.py BUILD [PATTERN]

A target's files are checked as one, since most of the time goes into torch's headers.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def read_targets(build: Path, pattern: str) -> dict[str, tuple[list[str], list[str]]]:
    """Each one's flags and sources."""
    # The clang-tidy wheel has no omp.h, so it reads the compiler's.
    omp_folder = subprocess.check_output(["c++", "-print-file-name=include"], text=True).strip()
    targets: dict[str, tuple[list[str], list[str]]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        sources = [str(file)]
        if file.is_relative_to(build):
            sources = re.findall(r'#include "(.*\.cpp)"', file.read_text())
        if sources := [source for source in sources if re.search(pattern, source)]:
            # clang cannot read GCC's precompiled header.
            command = re.sub(r" -include \S+cmake_pch\S+| -o .*", "", entry["command"])
            flags = [*shlex.split(command)[1:], "-idirafter", omp_folder]
            name = re.findall(r"CMakeFiles/(\w+)\.dir/", entry["command"])[-1]
            targets.setdefault(name, (flags, []))[1].extend(sources)
    return targets


def main() -> int:
    targets = read_targets(Path(sys.argv[1]).resolve(), "".join(sys.argv[2:]))
    config = Path(__file__).parents[1] / ".clang-tidy"
    with tempfile.TemporaryDirectory() as folder:

        def passes(name: str) -> bool:
            flags, sources = targets[name]
            whole = Path(folder, f"{name}.cpp")
            whole.write_text("".join(f'#include "{source}"  // NOLINT\n' for source in sources))
            command = ["clang-tidy", "--quiet", f"--config-file={config}", whole, "--", *flags]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                print(result.stdout or result.stderr, flush=True)
            return result.returncode == 0

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = list(pool.map(passes, targets))
    print(f"clang-tidy: {sum(results)} of {len(results)} targets pass")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
