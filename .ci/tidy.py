"""Runs clang-tidy on every C++ file of a build, on all cores. Usage: tidy.py BUILD [PATTERN]"""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def read_commands(build: Path, pattern: str) -> list[dict[str, str]]:
    # The clang-tidy wheel has no omp.h, so it reads the compiler's.
    omp_folder = subprocess.check_output(["c++", "-print-file-name=include"], text=True).strip()
    commands = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if not Path(entry["file"]).is_relative_to(build) and re.search(pattern, entry["file"]):
            # clang cannot read GCC's precompiled header.
            command = re.sub(r" -include \S+cmake_pch\S+", "", entry["command"])
            commands.append(entry | {"command": f"{command} -idirafter {omp_folder}"})
    return commands


def main() -> int:
    commands = read_commands(Path(sys.argv[1]).resolve(), "".join(sys.argv[2:]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(json.dumps(commands))

        def passes(file: str) -> bool:
            result = subprocess.run(
                ["clang-tidy", "--quiet", "-p", folder, file], capture_output=True, text=True
            )
            if result.returncode:
                print(result.stdout or result.stderr, flush=True)
            return result.returncode == 0

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = list(pool.map(passes, {entry["file"] for entry in commands}))
    print(f"clang-tidy: {sum(results)} of {len(results)} files pass")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
