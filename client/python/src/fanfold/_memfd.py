"""Linux's memfd, through libc: conda's builds of Python have no os.memfd_create and no seals."""

import ctypes
import os

SEAL_SHRINK = 2
SEAL_GROW = 4

_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def sealed_memfd(size: int, seals: int = SEAL_SHRINK | SEAL_GROW) -> int:
    """A descriptor, which the caller closes, of `size` zero bytes."""
    libc = ctypes.CDLL(None, use_errno=True)
    fd = _checked(libc.memfd_create(b"fanfold", _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
    try:
        os.ftruncate(fd, size)
        _checked(libc.fcntl(fd, _F_ADD_SEALS, seals))
    except BaseException:
        os.close(fd)
        raise
    return fd
