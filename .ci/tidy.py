"""Runs clang-tidy on each file, except those that it has already passed as they now are.

usage: tidy.py CLANG_TIDY BUILD_FOLDER CACHE_FOLDER FILE...

A pass is recorded under the tool's version, its settings, the compile command and the file's text, with a hash of every
header that was read. Paths inside the checkout are recorded relative to it, so another clone finds the same records.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path.cwd()


@functools.cache
def hash_of(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def search_path_flags(compiler: str) -> list[str]:
    """Points Clang to the standard library and the other built-in folders of the compiler that builds the project."""
    report = subprocess.run([compiler, "-xc++", "-E", "-v", os.devnull], capture_output=True, text=True, check=True)
    folders = re.findall(r"^ (/\S.*)$", report.stderr.partition("search starts here")[2], re.M)
    return ["-nostdinc++", *(("-isystem" if "/c++" in folder else "-idirafter") + folder for folder in folders)]


def with_module(arguments: list[str], scratch: Path) -> list[str]:
    """Clang cannot read GCC's precompiled header, so it makes a module of the same headers, once for all files."""
    if "-Winvalid-pch" not in arguments:
        return arguments
    at = arguments.index("-Winvalid-pch")  # Then come -include and the header.
    header, module_map = scratch / "torch.h", scratch / "torch.modulemap"
    if not header.exists():
        header.write_text(Path(arguments[at + 2]).read_text())
        module_map.write_text('module libtorch [system] { header "torch.h" export * }')
    flags = ["-fmodules", "-fno-implicit-module-maps", f"-fmodule-map-file={module_map}"]
    return [*arguments[:at], *flags, f"-fmodules-cache-path={scratch}", f"-include{header}", *arguments[at + 3 :]]


def headers_in(depfile: Path, scratch: Path) -> list[Path]:
    """The files that a Makefile rule names after its colon."""
    paths = map(Path, shlex.split(depfile.read_text().replace("\\\n", " "))[1:])
    kept = [path for path in paths if not path.is_relative_to(scratch)]
    return [path.relative_to(ROOT) if path.is_relative_to(ROOT) else path for path in kept]


def has_passed(record: Path) -> bool:
    return record.exists() and all(hash_of(Path(path)) == was for path, was in json.loads(record.read_text()).items())


def check(command: list[str], record: Path, scratch: Path) -> bool:
    depfile = scratch / f"{record.name}.d"
    done = subprocess.run([*command, f"-Wp,-MD,{depfile}"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        print(done.stdout, flush=True)
        return False
    unfinished = record.with_suffix(f".{os.getpid()}")
    unfinished.write_text(json.dumps({str(path): hash_of(path) for path in headers_in(depfile, scratch)}))
    unfinished.replace(record)
    return True


def main(tool: str, build: Path, cache: Path, files: list[Path], scratch: Path) -> int:
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): shlex.split(entry["command"]) for entry in entries}
    search_path = search_path_flags(next(iter(commands.values()))[0])
    version = subprocess.check_output([tool, "--version"], text=True)
    cache.mkdir(parents=True, exist_ok=True)

    jobs = []
    for file in sorted(files, key=lambda each: -each.stat().st_size):
        if file.resolve() not in commands:
            print(f"{file} is in no target of this build, so clang-tidy leaves it out")
            continue
        compile_command = commands[file.resolve()]
        arguments = [*compile_command[1 : compile_command.index("-o")], *search_path]
        precompiled = [hash_of(Path(each)) for each in arguments if each.endswith("cmake_pch.hxx")]
        settings = [hash_of(folder / ".clang-tidy") for folder in file.parents]
        key = repr([hash_of(Path(__file__)), version, settings, arguments, precompiled, str(file), hash_of(file)])
        record = cache / hashlib.sha256(key.replace(str(ROOT), "").encode()).hexdigest()
        if not has_passed(record):
            jobs.append(([tool, "--quiet", str(ROOT / file), "--", *with_module(arguments, scratch)], record))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = sum(pool.map(lambda job: check(*job, scratch), jobs))
    print(f"clang-tidy read {len(jobs)} of {len(files)} files, and {len(jobs) - passed} failed")
    return int(passed < len(jobs))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tool, build, cache, *files = sys.argv[1:]
        sys.exit(main(tool, Path(build), Path(cache), [Path(each) for each in files], Path(folder)))
