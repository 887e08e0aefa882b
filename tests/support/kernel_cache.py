"""Processes with a kernel cache of their own."""

import os
import subprocess
import sys


def python(code, cache, cpu=None, features=""):
    chosen = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features} if cpu else {}
    environment = {name: value for name, value in chosen.items() if value is not None}
    environment = os.environ | environment | {"XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True)
