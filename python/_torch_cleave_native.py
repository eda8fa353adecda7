"""Finds torch_cleave's compiled files. It stands outside the package so that the command need not import torch."""

import importlib.metadata
import importlib.util
import os
import re
import sys
from pathlib import Path

PACKAGE = Path(__file__).with_name("torch_cleave")


def check_torch(installed: str) -> None:
    """Raises ImportError unless this is the torch that Cleave was compiled against: LibTorch has no stable ABI."""
    built_for = (PACKAGE / "torch_version.txt").read_text()
    if re.findall(r"\d+", installed)[:3] != built_for.split("."):
        raise ImportError(
            f"torch_cleave was built for torch {built_for}, and torch {installed} is installed\n"
            f"  install torch=={built_for}, or build Cleave again from its source:\n"
            "  pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall SOURCE"
        )


def run_command() -> None:
    """Replaces this process with the cleave command, linked to this environment's torch."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit("error: torch is not installed\n  install the version that Cleave was built for")
    try:
        check_torch(importlib.metadata.version("torch"))
    except ImportError as error:
        sys.exit(f"error: {error}")
    libraries = (Path(torch.origin).with_name("lib") / "libtorch_cpu.so").resolve().parent
    search = os.pathsep.join(filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")]))
    os.execve(PACKAGE / "bin/cleave", ["cleave", *sys.argv[1:]], {**os.environ, "LD_LIBRARY_PATH": search})
