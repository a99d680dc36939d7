"""The benchmarks refuse a peer that was not built for the processor."""

import runpy

import pytest

from locations import REPOSITORY

LLAMA = runpy.run_path(REPOSITORY / "benchmarks/llama_cpp.py")
ZEN_3 = "model name\t: AMD EPYC\nflags\t\t: sse2 ssse3 fma avx f16c avx2\nbugs\t\t: avx512f\n"
ZEN_4 = "flags\t\t: sse2 ssse3 fma avx f16c avx2 avx512f avx512_vnni avx512_bf16\n"
GRAVITON = "Features\t: fp asimd asimddp\n"
AVX2 = "SSE3 = 1 | AVX = 1 | AVX2 = 1 | F16C = 1 | FMA = 1"


def check(cpuinfo, features):
    log = f"I srv: AVX512 = 1\nI system_info: n_threads = 1 / 2 | CPU : {features} | OPENMP = 1 |\n"
    LLAMA["check_instructions"](log, LLAMA["find_instructions"](cpuinfo))


@pytest.mark.parametrize(
    ("cpuinfo", "poor", "missing", "native"),
    [
        (ZEN_3, "SSE3 = 1", "AVX, AVX2, F16C, FMA", AVX2),
        (ZEN_3, AVX2.replace("AVX2 = 1", "AVX2 = 0"), "AVX2", AVX2),
        (
            ZEN_4,
            f"{AVX2} | AVX512_VNNI = 1",
            "AVX512, AVX512_BF16",
            f"{AVX2} | AVX512 = 1 | AVX512_VNNI = 1 | AVX512_BF16 = 1",
        ),
        (GRAVITON, "NEON = 1", "DOTPROD", "NEON = 1 | DOTPROD = 1"),
    ],
)
def test_llama_cpp_must_use_the_processors_vector_instructions(cpuinfo, poor, missing, native):
    check(cpuinfo, native)
    with pytest.raises(SystemExit, match=f"processor's {missing}, so"):
        check(cpuinfo, poor)


def test_a_llama_cpp_that_does_not_describe_its_build_is_refused():
    with pytest.raises(SystemExit, match="no `system_info`"):
        LLAMA["check_instructions"]("error: unknown argument", [])
