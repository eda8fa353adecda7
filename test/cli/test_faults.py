import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torchscript
from torch import nn

REQUEST = "--input 1x128 --device sim:0"


def in_shell(cleave, line):
    return subprocess.run(["bash", "-c", line], cwd=cleave.folder, capture_output=True, text=True)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_bad_file_is_named_with_what_it_is_and_what_to_do(cleave, net, tmp_path):
    whole, weights = (tmp_path / "net.pt").read_bytes(), net.state_dict()
    (tmp_path / "empty.pt").write_bytes(b"")
    (tmp_path / "cut.pt").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "lfs.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "text.pt").write_text("hello")
    (tmp_path / "onnx.pt").write_bytes(b"\x08\x09\x12\x07pytorch\x1a\x062.13.0")
    (tmp_path / "tensors.pt").write_bytes((2).to_bytes(8, "little") + b"{}")
    (tmp_path / "folder.pt").mkdir()
    torch.save(weights, tmp_path / "checkpoint.pt")
    torch.save(weights, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    for name, what, remedy in [
        ("empty.pt", "is empty", "export the model again"),
        ("cut.pt", "cut off", "export the model again"),
        ("lfs.pt", "git-lfs pointer", "git lfs pull"),
        ("text.pt", "not a .pt2 or TorchScript file", "torch.export.save"),
        ("onnx.pt", "an ONNX model", "torch.export.save"),
        ("tensors.pt", "safetensors", "torch.export.save"),
        ("folder.pt", "directory", "name one file"),
        ("checkpoint.pt", "state_dict", "torch.export.save"),
        ("old.pt", "old checkpoint", "torch.export.save"),
        ("missing.pt", "No such file", "check the path"),
    ]:
        for command in ["inspect", "run"]:
            message = cleave.error(command, name)
            assert name in message and what in message and remedy in message


@pytest.mark.parametrize("command", ["split net.pt -o net.pt", "plan net.pt -o plan.json", "plan net.pt --report x"])
def test_a_write_past_a_quota_leaves_the_old_files(cleave, plan, tmp_path, command):
    before = contents(tmp_path)
    done = in_shell(cleave, f"trap '' XFSZ; ulimit -f 1; cleave {command} {REQUEST}")
    assert done.returncode == 1 and "cannot write" in done.stderr and "was not changed" in done.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "ranks", "cause"),
    [
        (":", "--device cpu", "No space left"),
        (":", "--device cpu --device cpu@1 --pin 0=cpu,1=cpu@1,2=cpu@1", "No space left"),
        ("mount -o remount,ro,bind small", "--device cpu", "Read-only"),
    ],
)
def test_a_full_or_read_only_disk_leaves_the_old_files(cleave, net, change, ranks, cause):
    """The disk, of 160 KiB, is in a namespace of the test's own. It has room for the first rank's file alone."""
    start = "mkdir -p small; unshare --map-root-user --mount bash -c 'mount -t tmpfs -o size=160k tmpfs small && {}'"
    if in_shell(cleave, start.format(":")).returncode != 0:
        pytest.skip("this system lets no user mount a disk")
    output = "out.rank0.pt" if "@" in ranks else "out.pt"
    old = f"echo old > small/{output}"
    split = f"cleave split net.pt --input 1x128 {ranks} -o small/out.pt"
    done = in_shell(cleave, start.format(f"{old}; {change}; {split}; echo $?; ls -A small; cat small/*"))
    assert done.stdout.split() == ["1", output, "old"] and cause in done.stderr


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_writing_leaves_the_old_output_and_no_stray_file(tmp_path, blow):
    torchscript.script(nn.Embedding(200_000, 128, _weight=torch.zeros(200_000, 128))).save(tmp_path / "model.pt")
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / "split.pt").write_text("old")
    command = ["cleave", "split", tmp_path / "model.pt", "--input=1:int64", "--device=sim:0", "-o", folder / "split.pt"]

    def is_writing(process):
        with contextlib.suppress(OSError):
            files = Path(f"/proc/{process.pid}/fd").iterdir()
            return any(each.readlink().parent == folder.resolve() and each.stat().st_size > 0 for each in files)

    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while not is_writing(process) and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(blow)
    assert process.returncode == -blow
    assert contents(folder) == {"split.pt": b"old"}


def test_input_and_output_may_be_one_path(cleave, net, tmp_path):
    shutil.copy(tmp_path / "net.pt", tmp_path / "same.pt")
    cleave("split", "same.pt", *REQUEST.split(), "-o", "same.pt")
    assert cleave("verify", "net.pt", "same.pt", "--input", "1x128")["largest_difference"] == 0


@pytest.mark.parametrize("flag", ["--report", "--dot", "--trace", "--export-device-map"])
def test_a_bad_path_for_a_view_leaves_the_model_unsplit(cleave, net, tmp_path, flag):
    before = contents(tmp_path)
    assert "missing/view" in cleave.error("split", "net.pt", *REQUEST.split(), "-o", "net.pt", flag, "missing/view")
    assert contents(tmp_path) == before


class Spread(nn.Module):
    def forward(self, x):
        return x.expand(1 << 30, 1 << 24, 1, 128) + 1


def test_what_is_past_a_limit_is_refused_under_a_cap_on_memory_and_time(cleave, plan, tmp_path):
    (tmp_path / "huge.json").touch()
    os.truncate(tmp_path / "huge.json", 2**36)
    (tmp_path / "deep.json").write_text("[" * 10**6)
    (tmp_path / "many.json").write_text(
        json.dumps({"devices": [{"device": "cpu", "name": str(at)} for at in range(10**4)]})
    )
    plan["examples"][0]["arguments"][0]["shape"] = [2**40, 128]
    (tmp_path / "wide.json").write_text(json.dumps(plan))
    torchscript.script(Spread()).save(tmp_path / "spread.pt")
    nested = type("Nested", (torch.jit.ScriptModule,), {})()
    nested.define(
        "def forward(self, x):\n"
        + "".join(f"{' ' * depth}if x.dim() > 0:\n" for depth in range(1, 510))
        + " " * 510
        + "x = x + 1\n return x\n"
    )
    nested.save(tmp_path / "nested.pt")
    for arguments, words in [
        ("net.pt --input 1x128 --config huge.json", "more than 512.0 MiB"),
        ("net.pt --plan huge.json", "more than 512.0 MiB"),
        ("net.pt --input 1x128 --config deep.json", "more than 64 deep"),
        ("net.pt --input 1x128 --config many.json", "at most 127\n  list only"),
        ("net.pt --plan wide.json", "too large"),
        ("net.pt --input 99999999999x99999999999 --device cpu", "too large"),
        ("net.pt --input 99999999999999999999 --device cpu", "not a shape"),
        ("net.pt --input 1x128 --device sim:0=1e19", "too large"),
        (f"spread.pt {REQUEST}", "16 TiB\n  give inputs"),
        (f"nested.pt {REQUEST}", "more than 500 deep"),
    ]:
        done = in_shell(cleave, f"ulimit -t 60 -d {2**21}; cleave plan {arguments}")
        assert done.returncode == 1 and words in done.stderr and len(done.stderr.splitlines()) <= 6, done.stderr
