"""Copies of an array with unusual memory properties."""

import numpy as np


def copy_unaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def copy_read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)
