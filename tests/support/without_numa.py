"""Runs a command with the NUMA system calls denied, as Docker's default seccomp profile does."""

import ctypes
import errno
import os
import platform
import struct
import sys

NUMA_CALLS = {"x86_64": (237, 238, 239), "aarch64": (235, 236, 237)}[platform.machine()]
LOAD_NUMBER, SKIP_UNLESS_EQUAL, RETURN = 0x20, 0x15, 0x06
DENY, ALLOW = 0x00050000 | errno.EPERM, 0x7FFF0000
SET_NO_NEW_PRIVS, SET_SECCOMP, MODE_FILTER = 38, 22, 2

if __name__ == "__main__":
    rules = [(LOAD_NUMBER, 0, 0, 0)]
    for number in NUMA_CALLS:
        rules += [(SKIP_UNLESS_EQUAL, 0, 1, number), (RETURN, 0, 0, DENY)]
    rules.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0)) == 0
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    assert prctl(SET_SECCOMP, word(MODE_FILTER), program) == 0
    os.execvp(sys.argv[1], sys.argv[1:])
