"""Runs everything in examples/, and builds a project against an installed package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
BUILD = Path(shutil.which("make_resnet") or "/bin/missing").parents[1]

needs_build = pytest.mark.skipif(not (BUILD / "CMakeCache.txt").exists(), reason="run it through ./dev test")


def run(*command, **environment):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "resnet18.pt"
    run("make_resnet", path)
    return path


def test_the_example_that_splits_a_module():
    assert "2 stages" in run(sys.executable, EXAMPLES / "split.py")


def test_the_example_of_the_pass(resnet):
    lines = run(sys.executable, EXAMPLES / "executor_pass.py", resnet).splitlines()
    assert [line.endswith("[0, 0]") for line in lines] == [True, False, False, True]


@needs_build
def test_a_preloaded_library_splits_a_program_that_does_not_know_it(resnet):
    assert "libcleave" not in run("readelf", "-d", BUILD / "bin/plain_program")
    alone = run("plain_program", resnet)
    library, config = BUILD / "lib/libcleave.so", EXAMPLES / "pass.json"
    preloaded = run("plain_program", resnet, LD_PRELOAD=str(library), CLEAVE_CONFIG=str(config))
    assert re.findall("result.*", preloaded) == re.findall("result.*", alone) != []
    peaks = [int(peak) for peak in re.findall(r"held (\d+)", preloaded)]
    assert len(peaks) == 2 and max(peaks) <= 32 * 2**20


@needs_build
def test_a_separate_project_builds_against_the_installed_package(resnet, tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved prefix")
    source = shutil.copytree(EXAMPLES / "project", tmp_path / "project")
    run("cmake", "-S", source, "-B", tmp_path / "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    output = run(tmp_path / "build/embed", resnet, "sim:0", "32MiB", "sim:1", "32MiB")
    assert "2 stages" in output and "8 of 8 answers" in output
    assert "equals the original" in run(prefix / "bin/cleave", "verify", resnet, "--input=1x3x64x64", "--device=sim:0")


@needs_build
def test_only_the_public_api_is_exported():
    headers = "".join(path.read_text() for path in (EXAMPLES.parent / "include/cleave").iterdir())
    for library in ["libcleave.so", "libcleave_sim.so"]:
        symbols = run(
            "nm", "--dynamic", "--demangle", "--defined-only", "--format=just-symbols", BUILD / "lib" / library
        )
        assert symbols
        for symbol in symbols.splitlines():
            name = re.match(r"(?:\w[\w ]* for )?cleave::(?:\w+::)*(operator<<|~?\w+)", symbol)
            assert name and name[1] in headers, symbol
