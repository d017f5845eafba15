"""Linux's memfd, through libc: conda's builds of Python have no os.memfd_create and no seals."""

import contextlib
import ctypes
import mmap
import os

SEAL_SHRINK = 2
SEAL_GROW = 4

_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22
_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def sealed_memfd(size: int, seals: int = SEAL_SHRINK | SEAL_GROW) -> int:
    """A new memfd of `size` zero bytes. The caller closes the descriptor."""
    libc = ctypes.CDLL(None, use_errno=True)
    fd = _checked(libc.memfd_create(b"fanfold", _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
    try:
        os.ftruncate(fd, size)
        _checked(libc.fcntl(fd, _F_ADD_SEALS, seals))
    except BaseException:
        os.close(fd)
        raise
    return fd


def use_huge_pages(fd: int, size: int) -> None:
    """Allocates a memfd's memory at once, in huge pages where the kernel has them.

    By default Linux ignores MADV_HUGEPAGE on a memfd. It obeys MADV_COLLAPSE, from 6.1 on, through
    a mapping that is aligned and has a page in each extent.
    """
    size -= size % _HUGE_PAGE
    if not size:
        return
    libc = ctypes.CDLL(None)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    # Unlike mmap.madvise, a call through ctypes gives up the GIL, and this one zeroes every page.
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    with contextlib.suppress(OSError), mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE) as room:
        address = ctypes.addressof(ctypes.c_char.from_buffer(room))
        skip = -address % _HUGE_PAGE
        libc.mmap(address + skip, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, fd, 0)
        for offset in range(skip, skip + size, _HUGE_PAGE):
            room.madvise(_MADV_POPULATE_READ, offset, 1)
        libc.madvise(address + skip, size, _MADV_COLLAPSE)
