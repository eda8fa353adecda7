"""The checks that guard the project must themselves notice a fault."""

import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOUND = {
    "stages": ["sim:0", "cpu"],
    "out_of_memory": False,
    "planned_bytes": 100,
    "reserve_bytes": 10,
    "allocated_bytes": 110,
    "difference": 1e-6,
}


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return lambda name: importlib.import_module(f"gpu.{name}")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"stages": ["cpu"]}, "one device"),
        ({"out_of_memory": True}, "out of memory"),
        ({"allocated_bytes": 111}, "more than the plan"),
        ({"difference": 0.01}, "differ"),
        ({"difference": None}, "differ"),
    ],
)
def test_the_gpu_check_names_each_fault(gpu, change, words):
    assert gpu("splitting").faults_in(SOUND) == []
    [fault] = gpu("splitting").faults_in(SOUND | change)
    assert words in fault


def test_the_gpu_check_outlives_a_crash_and_a_hang(gpu):
    run_isolated = gpu("isolation").run_isolated
    assert run_isolated(time.monotonic() + 60, abs, -3) == 3
    with pytest.raises(RuntimeError, match="terminated abruptly"):
        run_isolated(time.monotonic() + 60, os._exit, 1)
    with pytest.raises(TimeoutError):
        run_isolated(time.monotonic(), time.sleep, 600)


# It stands in for clang-tidy: it lists the file's one header, and fails if either holds the word "fault".
FAKE_TIDY = """#!/bin/bash
[[ $1 == --version ]] && exec echo 1
last=${*: -1}
echo "a.o: $3 $PWD/a.h" >"${last#-Wp,-MD,}"
! grep -q fault "$3" a.h
"""


def test_clang_tidy_skips_only_what_it_has_passed(tmp_path):
    tool = tmp_path / "tool"
    tool.write_text(FAKE_TIDY)
    tool.chmod(0o755)

    def tidy(clone, flag="-O1", **texts):
        folder = tmp_path / clone
        folder.mkdir(exist_ok=True)
        for name, key in [("a.cpp", "source"), ("a.h", "header"), (".clang-tidy", "checks")]:
            (folder / name).write_text(texts.get(key, ""))
        entry = {"file": str(folder / "a.cpp"), "command": f"{os.environ.get('CXX', 'c++')} -I{folder} {flag} -o a.o"}
        (folder / "compile_commands.json").write_text(json.dumps([entry]))
        command = [sys.executable, ROOT / ".ci/tidy.py", tool, folder, tmp_path / "cache", "a.cpp"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        return "failed" if done.returncode else "skipped" if "read 0 of" in done.stdout else "read"

    assert [tidy("first"), tidy("first"), tidy("second")] == ["read", "skipped", "skipped"]
    assert [tidy("first", header="fault"), tidy("first", header="fault")] == ["failed", "failed"]
    for change in [{"source": "x"}, {"checks": "x"}, {"flag": "-DX"}, {"header": "x"}]:
        assert tidy("first", **change) == "read"
