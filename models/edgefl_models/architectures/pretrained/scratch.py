"""Memory that every layer uses in turn.

Fresh tensors for short-lived values would leave the heap full of holes between those that the
backward pass keeps: a third of the process, with a page fault for each new page.
"""

import math
import threading

import torch
from torch import Tensor

_held = threading.local()


def scratch(use: str, like: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """(len(like), width), valid until this thread next asks for the same use."""
    buffers, shape, key = vars(_held), (len(like), width), f"{use} {like.device}"
    size = math.prod(shape)
    if key not in buffers or len(buffers[key]) < size:
        # With room to grow, which costs nothing until it is touched.
        buffers[key] = torch.empty(2 * size, dtype=dtype, device=like.device)
    return buffers[key][:size].view(shape)
