"""Settings of Python's garbage collector and of the C allocator that make a job quicker."""

import atexit
import ctypes
import gc
import sys

M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
M_MMAP_THRESHOLD = -3


def pause_collector() -> None:
    """Before and after a job: searching torch's imports for garbage takes over a second."""
    gc.disable()


def prepare_for_job() -> None:
    if not gc.isenabled():
        gc.freeze()  # what the imports made is here to stay
        gc.enable()
        atexit.register(gc.unfreeze)  # or a file that the script left open would lose its text
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
        # By default glibc hands a step's activations back to the system, and the next step takes
        # thousands of page faults to get them again. Let it keep some.
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
