"""The short form of `check`. Run as a program, this prints what its CPU's instructions give."""

import hashlib
import json
import subprocess

from cpuinfer.kernels.matmul.dots import usable_dots
from cpuinfer.kernels.matmul.formats import FORMATS
from cpuinfer.model.weights.synthetic import noise
from tests.support.products import multiply, pack


def digest(dot):
    """Of w8a8 products in tiles of every height, with long groups, short ones and a ragged end."""
    weights, x = pack(noise(1, (70, 601)), "w8a8", dot), noise(2, (13, 601))
    products = (multiply(x[:rows], weights).tobytes() for rows in range(1, len(x) + 1))
    return hashlib.sha256(b"".join(products)).hexdigest()


def test_arms_instructions_give_this_cpus_bits(arm_python):
    for start in ("compiling", "from the cache"):
        found = json.loads(subprocess.check_output([arm_python, "-m", "tests.arm.test_products"]))
        assert found == dict.fromkeys(("smlal", "sdot", "i8mm"), digest(None)), start


if __name__ == "__main__":
    print(json.dumps({dot.name: digest(dot) for dot in usable_dots(FORMATS["w8a8"])}))
