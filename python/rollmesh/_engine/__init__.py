"""Loads the C++ engine, once it is known to match the installed torch."""

import os
from importlib.resources import files

import torch

from rollmesh.errors import InputError


def check_torch(built_with: str, installed: str) -> None:
    """Raises unless the installed torch has the version that the engine was built with.

    A suffix such as `+cpu` is ignored, since it does not change torch's C++ interface.
    """
    wanted = built_with.partition("+")[0]
    if installed.partition("+")[0] != wanted:
        raise InputError(
            f"Rollmesh was built with torch {built_with}, but torch {installed} is installed. Run "
            f"`pip install torch=={wanted}`, or rebuild from Rollmesh's source with `pip install "
            "scikit-build-core libucx-cu12 nlohmann-json && pip install --no-build-isolation "
            "--no-cache-dir .`"
        )


check_torch((files("rollmesh") / "_torch_version.txt").read_text().strip(), torch.__version__)

# These variables are set only while the engine loads. Without them, UCX would install handlers for
# SIGHUP and for crashes, patch mmap, and send its warnings to stdout.
_UCX_SETTINGS = {
    "UCX_DEBUG_SIGNO": "0",
    "UCX_ERROR_SIGNALS": "",
    "UCX_MEM_EVENTS": "n",
    "UCX_LOG_FILE": "stderr",
    "UCX_WARN_UNUSED_ENV_VARS": "n",  # clusters set variables for transports that our UCX lacks
}
_added = {name: value for name, value in _UCX_SETTINGS.items() if name not in os.environ}
os.environ.update(_added)

from rollmesh import _core as core  # noqa: E402, TID251

for _name in _added:
    del os.environ[_name]

__all__ = ["core"]
