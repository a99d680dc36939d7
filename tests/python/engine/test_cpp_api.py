"""The C++ library as a program outside the project uses it."""

import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import torch
import transformers

import tiny
from locations import REPOSITORY


def test_the_cpp_example_builds_against_the_installed_package_and_learns(project):
    build, saved = project.path / "build", project.path / "saved"
    package = f"-Drollmesh_DIR={Path(str(files('rollmesh') / 'librollmesh.so')).parent / 'cmake'}"
    for command in (["-S", REPOSITORY / "examples/cpp", "-B", build, package], ["--build", build]):
        subprocess.run([sys.executable, "-m", "cmake", *command], check=True)
    favourite = tiny.encode("a")[0]
    output = subprocess.check_output(
        [build / "favour", project.path / "model", saved, str(favourite), "1e-2"], text=True
    )
    rewards = [float(line.split()[-1]) for line in output.splitlines()]
    assert rewards[0] < 0.2 < 0.8 < rewards[-1]
    model = transformers.AutoModelForCausalLM.from_pretrained(saved)
    assert model(torch.tensor([[favourite] * 3])).logits[0, -1].argmax() == favourite
