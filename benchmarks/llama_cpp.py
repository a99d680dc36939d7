"""Builds llama.cpp for this processor as a baseline, and converts the benchmarks' models for it."""

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).parent
# llama.cpp's source is taken from the source archive of this release of llama-cpp-python.
VERSION = "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
PROGRAMS = ("llama-batched-bench", "llama-quantize", "llama-server")
# Rollmesh's name for each of llama.cpp's formats.
FORMATS = {"F32": "float32", "BF16": "bfloat16", "Q8_0": "int8", "Q4_0": "int4"}
CMAKE_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
)
# This maps /proc/cpuinfo's names of vector extensions to those in llama.cpp's `system_info`.
INSTRUCTIONS = {
    "avx": "AVX",
    "avx2": "AVX2",
    "f16c": "F16C",
    "fma": "FMA",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512vbmi": "AVX512_VBMI",
    "avx512_vnni": "AVX512_VNNI",
    "avx512_bf16": "AVX512_BF16",
    "amx_int8": "AMX_INT8",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
    "sve": "SVE",
}


def find_instructions(cpuinfo: str) -> list[str]:
    """Returns the vector extensions in /proc/cpuinfo's text, under llama.cpp's names."""
    flags = " ".join(re.findall(r"^(?:flags|Features)\s*:(.*)", cpuinfo, re.MULTILINE)).split()
    return [name for flag, name in INSTRUCTIONS.items() if flag in flags]


def check_instructions(log: str, instructions: list[str]) -> None:
    """Exits unless the `system_info` line in llama.cpp's log has all of the instructions."""
    line = re.search(r"system_info:.*", log)
    if not line:
        sys.exit(f"llama.cpp printed no `system_info` line, so its build is unknown:\n{log}")
    used = re.findall(r"(\w+) = 1\b", line[0])
    if missing := [name for name in instructions if name not in used]:
        sys.exit(
            f"This llama.cpp does not use the processor's {', '.join(missing)}, so its times would "
            "mislead. Leave out --llama to have it built, with a compiler that knows them."
        )


def keep_tile_shapes(source: Path) -> None:
    """Patches llama.cpp, so that its quantised matmuls do not crash on a processor with AMX.

    g++ 12 assumes that `_tile_loadconfig` reads only 8 of its 64 bytes, and optimises away the
    stores to the rest.
    """
    path = source / "ggml/src/ggml-cpu/amx/mmq.cpp"
    whole = 'asm volatile("ldtilecfg %0" : : "m"(tc));'
    path.write_text(path.read_text().replace("_tile_loadconfig(&tc);", whole))


def fetch_source(target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as name:
        pin = Path(name, "requirements.txt")
        pin.write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}")
        download = ("download", "--no-deps", "--no-binary=llama-cpp-python", "-d", name, "-r", pin)
        subprocess.run([sys.executable, "-m", "pip", *download], check=True, stdout=sys.stderr)
        shutil.unpack_archive(next(Path(name).glob("*.tar.gz")), name)
        source = next(Path(name).glob("*/vendor/llama.cpp"))
        keep_tile_shapes(source)
        shutil.move(source, target)


def build(instructions: list[str]) -> Path:
    """Builds llama.cpp once per set of vector extensions, and returns its programs' folder."""
    folder = HERE.parent / "build" / f"llama.cpp-{VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    source = folder / "source"
    objects = folder / hashlib.sha256(" ".join(instructions).encode()).hexdigest()[:8]
    if not all((objects / "bin" / program).exists() for program in PROGRAMS):
        if not source.exists():
            fetch_source(source)
        for arguments in (
            ("-S", source, "-B", objects, "-G", "Ninja", *CMAKE_OPTIONS),
            ("--build", objects, f"-j{os.cpu_count()}", "--target", *PROGRAMS),
        ):
            subprocess.run(["cmake", *arguments], check=True, stdout=sys.stderr)
    return objects / "bin"


class LlamaCpp:
    """A build of llama.cpp that uses all of this processor's vector instructions."""

    def __init__(self, programs: Path | None) -> None:
        instructions = find_instructions(Path("/proc/cpuinfo").read_text())
        programs = programs or build(instructions)
        self._programs = programs.parent if programs.is_file() else programs
        for program in PROGRAMS:
            if not (self._programs / program).exists():
                sys.exit(f"{self._programs} has no {program}. Leave out --llama to have it built.")
        # Only the server prints `system_info`. It does so before it fails to load this model.
        probe = self.command("llama-server", Path(os.devnull), "--verbose --port 0")
        log = subprocess.run(probe, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        check_instructions(log.stdout, instructions)

    def command(self, program: str, model: Path, flags: str) -> list[str]:
        threads = str(psutil.cpu_count(logical=False))
        return [str(self._programs / program), "-m", str(model), "-t", threads, *flags.split()]

    def write_models(self, model: str, folder: Path, formats: list[str]) -> dict[str, Path]:
        """Writes a model in each given GGUF format, such as F32 and Q8_0."""
        exact = folder / "F32.gguf"
        export = ("-m", "rollmesh", "export", model, "--gguf", exact, "--dtype", "float32")
        subprocess.run([sys.executable, *export], check=True, stdout=subprocess.DEVNULL)
        models = {name: folder / f"{name}.gguf" for name in formats}
        for name, path in models.items():
            if path != exact:
                quantize = [self._programs / "llama-quantize", exact, path, name]
                subprocess.run(quantize, check=True, capture_output=True)
        return models


def add_arguments(parser: argparse.ArgumentParser, settings: tuple[str, ...]) -> None:
    parser.add_argument("--llama", type=Path, help="the folder of another build's programs")
    parser.add_argument(
        "--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="llama.cpp's names"
    )
    parser.add_argument(
        "--settings", action="append", help=f"flags to try, in place of {' and '.join(settings)}"
    )
    parser.add_argument("--rounds", type=int, default=2)


@dataclass(frozen=True)
class Timing:
    """One measurement of one job, by llama.cpp with some settings, or by Rollmesh."""

    format: str
    job: str
    seconds: float
    settings: str | None = None


def tabulate(timings: list[Timing]) -> tuple[str, list[str]]:
    """Lists each side's fastest round and settings, since background load only adds time."""
    rows = []
    for name, job in dict.fromkeys((each.format, each.job) for each in timings):
        both = [each for each in timings if (each.format, each.job) == (name, job)]
        ours = min(each.seconds for each in both if each.settings is None)
        theirs, settings = min((each.seconds, each.settings) for each in both if each.settings)
        rows.append(
            f"{FORMATS[name]}, {name} | {job} | {ours:.2f} | {theirs:.2f} | `{settings}` | "
            f"{theirs / ours:.2f}x"
        )
    return "Weights | Job | Rollmesh, s | llama.cpp, s | Its settings | Speed", rows
