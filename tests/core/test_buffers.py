"""A pooled buffer is reused, but never while an array references it."""

import numpy as np

from cp_frames._core.probabilities.buffers import allocate_array, copy_array

SHAPE = (20_000, 4)


def test_buffer_is_not_reused_while_a_view_exists():
    view = copy_array(np.ones(SHAPE), np.float64, "F").T[:, ::-1]
    other = copy_array(np.zeros(SHAPE), np.float64)
    assert not np.shares_memory(view, other)
    assert (view == 1).all()


def test_buffer_is_reused_after_its_array_is_freed():
    buffer = allocate_array(SHAPE, np.float64).base.base
    assert allocate_array(SHAPE, np.float32).base.base.obj is buffer.obj
