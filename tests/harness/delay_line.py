"""A long cable between two new TAP devices: python delay_line.py DEVICE DEVICE SECONDS.

Each Ethernet frame comes out of the other device that many seconds after it went in. The delay is
below TCP, so the two ends' windows and congestion control see it, which they would not through a
relay. It does the job of netem, which not every kernel has. It ends when its input closes.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import sys
import time

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2

LARGEST_FRAME = 65536 + 64


def _open_tap(name):
    """With offloads, a frame has up to 64 KiB and no checksum, so Python has few to move."""
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def _carry(near, far, seconds):
    other_end, in_flight = {near: far, far: near}, collections.deque()
    while True:
        wait = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        readable = select.select([sys.stdin, near, far], [], [], wait)[0]
        if sys.stdin in readable:
            return
        for tap in readable:
            with contextlib.suppress(BlockingIOError):
                for _ in range(64):
                    frame = os.read(tap, LARGEST_FRAME)
                    in_flight.append((time.monotonic() + seconds, other_end[tap], frame))
        now = time.monotonic()
        while in_flight and in_flight[0][0] <= now:
            _, tap, frame = in_flight.popleft()
            with contextlib.suppress(OSError):  # A device that is down takes no frame.
                os.write(tap, frame)


if __name__ == "__main__":
    taps = [_open_tap(name) for name in sys.argv[1:3]]
    print(flush=True)
    _carry(*taps, float(sys.argv[3]))
