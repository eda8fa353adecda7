"""Runs clang-tidy on each file, except those that it has already passed as they now are.

usage: tidy.py CLANG_TIDY BUILD_FOLDER CACHE_FOLDER FILE...

A pass is recorded under the tool's version, its settings, the compile command and the file's text, with a hash of every
header that was read. Paths inside the checkout are recorded relative to it, so another clone finds the same records.

Most checks walk all of LibTorch's declarations, which takes seconds. So they read a target's files as one unit. Each
file is then read alone by the few checks that look only at the main file. That also shows that it compiles alone.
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
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path.cwd()
STARTED = time.time()
MAIN_FILE_CHECKS = "-*,misc-unused-alias-decls,misc-unused-using-decls,readability-redundant-preprocessor"


class Source(NamedTuple):
    path: Path
    target: str
    arguments: tuple[str, ...]
    record: Path


@functools.cache
def hash_of(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def search_path_flags(compiler: str) -> list[str]:
    """Points Clang to the standard library and the other built-in folders of the compiler that builds the project."""
    report = subprocess.run([compiler, "-xc++", "-E", "-v", os.devnull], capture_output=True, text=True, check=True)
    folders = re.findall(r"^ (/\S.*)$", report.stderr.partition("search starts here")[2], re.M)
    return ["-nostdinc++", *(("-isystem" if "/c++" in folder else "-idirafter") + folder for folder in folders)]


def read_sources(tool: str, build: Path, cache: Path, files: list[Path]) -> list[Source]:
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): shlex.split(entry["command"]) for entry in entries}
    search_path = search_path_flags(next(iter(commands.values()))[0])
    version = subprocess.check_output([tool, "--version"], text=True)
    settings = [version, hash_of(Path(__file__)), hash_of(ROOT / ".clang-tidy")]
    sources = []
    for file in files:
        if file.resolve() not in commands:
            print(f"{file} is in no target of this build, so clang-tidy leaves it out")
            continue
        command = commands[file.resolve()]
        output = command.index("-o")
        # Without FMT_HEADER_ONLY, Clang reads only fmt's declarations, and not all its code.
        flags = [flag for flag in command[1:output] if not flag.startswith("-DFMT_HEADER_ONLY")]
        arguments = (*flags, *search_path, "-Wno-unknown-warning-option")
        precompiled = [hash_of(Path(each)) for each in arguments if each.endswith("cmake_pch.hxx")]
        key = repr([settings, arguments, precompiled, str(file), hash_of(file)]).replace(str(ROOT), "")
        target = command[output + 1].partition(".dir/")[0]
        sources.append(Source(ROOT / file, target, arguments, cache / hashlib.sha256(key.encode()).hexdigest()))
    return sources


def with_module(arguments: tuple[str, ...], scratch: Path) -> list[str]:
    """Clang cannot read GCC's precompiled header, so it makes a module of the same headers, once for all files."""
    if "-Winvalid-pch" not in arguments:
        return list(arguments)
    at = arguments.index("-Winvalid-pch")  # Then come -include and the header.
    header, module_map = scratch / "torch.h", scratch / "torch.modulemap"
    if not header.exists():
        header.write_text(Path(arguments[at + 2]).read_text())
        module_map.write_text('module libtorch [system] { header "torch.h" export * }')
    flags = ["-fmodules", "-fno-implicit-module-maps", f"-fmodule-map-file={module_map}"]
    flags.append("-fmodules-ignore-macro=CLEAVE_VERSION")  # Or the command would get a module of its own.
    return [*arguments[:at], *flags, f"-fmodules-cache-path={scratch}", f"-include{header}", *arguments[at + 3 :]]


def runs_for(stale: list[Source], scratch: Path) -> list[tuple[list[str], list[Source]]]:
    """The arguments of each run of clang-tidy, with the sources that it checks. The units come first."""
    groups = defaultdict(list)
    for source in stale:
        groups[source.target, source.arguments].append(source)
    units, singles = [], []
    for (_, arguments), group in groups.items():
        flags = with_module(arguments, scratch)
        checks = []
        if len(group) > 1 and "-fmodules" in flags:
            unit = scratch / f"{group[0].record.name}.cpp"
            unit.write_text("".join(f'#include "{source.path}"  // NOLINT\n' for source in group))
            units.append(([str(unit), "--", *flags], group))
            checks = [f"--checks={MAIN_FILE_CHECKS}"]
        for source in group:
            depfile = f"-Wp,-MD,{scratch / source.record.name}.d"
            singles.append(([*checks, str(source.path), "--", *flags, depfile], [source]))
    return units + singles


def has_passed(source: Source) -> bool:
    if not source.record.exists():
        return False
    return all(hash_of(Path(path)) == was for path, was in json.loads(source.record.read_text()).items())


def record_pass(source: Source, scratch: Path) -> None:
    rule = (scratch / f"{source.record.name}.d").read_text().replace("\\\n", " ")
    paths = [Path(each.replace("\\ ", " ")) for each in re.findall(r"(?:\\ |\S)+", rule)[1:]]
    paths = [path for path in paths if scratch not in path.parents]
    if any(not path.exists() or path.stat().st_mtime > STARTED for path in paths):
        return  # It was edited meanwhile, so its present text may not be the one that passed.
    names = {str(path).removeprefix(f"{ROOT}/"): hash_of(path) for path in paths}
    unfinished = source.record.with_suffix(f".{os.getpid()}")
    unfinished.write_text(json.dumps(names))
    unfinished.replace(source.record)


def passes(tool: str, arguments: list[str]) -> bool:
    command = [tool, "--quiet", f"--config-file={ROOT / '.clang-tidy'}", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        print(done.stdout, flush=True)
    return done.returncode == 0


def main(tool: str, build: Path, cache: Path, files: list[Path], scratch: Path) -> int:
    cache.mkdir(parents=True, exist_ok=True)
    stale = [source for source in read_sources(tool, build, cache, files) if not has_passed(source)]
    runs = runs_for(stale, scratch)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda run: passes(tool, run[0]), runs))
    failed = {source for (_, group), passed in zip(runs, results, strict=True) if not passed for source in group}
    for source in stale:
        if source not in failed:
            record_pass(source, scratch)
    print(f"clang-tidy read {len(stale)} of {len(files)} files, and {'some' if failed else 'none'} failed")
    return int(bool(failed))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tool, build, cache, *files = sys.argv[1:]
        sys.exit(main(tool, Path(build), Path(cache), [Path(each) for each in files], Path(folder)))
