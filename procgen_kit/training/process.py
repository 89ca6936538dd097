"""The settings of a whole process that training needs."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def keep_freed_memory() -> None:
    """Stops glibc from handing each activation back to the kernel, only to fault it in again."""
    trim_threshold = -1
    top_pad = -2
    mmap_threshold = -3
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 1 << 30)
        mallopt(top_pad, 64 << 20)


def seed_users_code(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002


@contextmanager
def random_state_kept() -> Iterator[None]:
    state = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        np.random.set_state(state)  # noqa: NPY002


@contextmanager
def tuned_for_training(deterministic: bool) -> Iterator[None]:
    """Puts all back afterwards but the allocator's settings, which glibc cannot restore."""
    keep_freed_memory()
    threads = torch.get_num_threads()
    searched = torch.backends.cudnn.benchmark
    switched = deterministic and not torch.are_deterministic_algorithms_enabled()
    torch.backends.cudnn.benchmark = not deterministic  # its search picks kernels by their timing
    if switched:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with random_state_kept():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = searched
        if switched:
            torch.use_deterministic_algorithms(False)
