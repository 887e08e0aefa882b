import hashlib

import numpy as np


def weight_digest(weight):
    """Of a float32 matrix, with -0 read as 0."""
    assert weight.dtype == np.float32
    return hashlib.sha256((weight + np.float32(0)).tobytes()).hexdigest()[:24]
