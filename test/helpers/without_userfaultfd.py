"""Runs a command in which the system call `userfaultfd` fails, as it does under Docker's default seccomp profile.

usage: python without_userfaultfd.py COMMAND...
"""

import ctypes
import errno
import os
import platform
import struct
import sys

USERFAULTFD = {"x86_64": 323, "aarch64": 282}
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW = 0x0005_0000, 0x7FFF_0000


def forbid_userfaultfd():
    instructions = [
        (LOAD_WORD, 0, 0, 0),  # The number of the system call.
        (JUMP_IF_EQUAL, 0, 1, USERFAULTFD[platform.machine()]),
        (RETURN, 0, 0, FAIL | errno.EPERM),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 or prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "this system takes no seccomp filter")


if __name__ == "__main__":
    forbid_userfaultfd()
    os.execvp(sys.argv[1], sys.argv[1:])
