"""netlab's cables with a delay or with losses, for kernels without netem.

    delay_line.py MILLISECONDS LOSS SWITCH_NAMESPACE HOST_NAMESPACE...

Carries frames between each host's TAP device and its port on the switch, and holds back those
that go towards the switch. Frames stay offloaded, up to 64 KiB each, so there are few of them,
and a lost one takes all of its packets with it.
"""

import ctypes
import fcntl
import os
import random
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

CLONE_NEWNET = 0x40000000
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_OFFLOAD_HEADER = 0x0002 | 0x1000 | 0x4000  # IFF_TAP, IFF_NO_PI, IFF_VNET_HDR
CHECKSUM_AND_TSO = 0x01 | 0x02
ETHERTYPE, IPV4 = slice(22, 24), b"\x08\x00"  # After the offload header and the two addresses.


def open_tap(namespace, name):
    with open(f"/run/netns/{namespace}") as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(tap, TUNSETOFFLOAD, CHECKSUM_AND_TSO)
    return tap


def frames(tap):
    with suppress(BlockingIOError):
        while True:
            yield os.read(tap, 1 << 17)


def main(delay, loss, switch, hosts):
    to_port, to_host = {}, {}
    for index, host in enumerate(hosts):
        card, port = open_tap(host, "eth0"), open_tap(switch, f"port{index}")
        to_port[card], to_host[port] = port, card
    os.nice(-20)  # A cable does not wait for a core.
    print("ready", flush=True)
    held, chance = deque(), random.Random(0)
    while True:
        timeout = max(held[0][0] - time.monotonic(), 0) if held else None
        for tap in select.select([*to_port, *to_host], [], [], timeout)[0]:
            for frame in frames(tap):
                if tap in to_host:
                    os.write(to_host[tap], frame)
                elif frame[ETHERTYPE] != IPV4 or chance.random() >= loss:
                    held.append((time.monotonic() + delay, to_port[tap], frame))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


if __name__ == "__main__":
    main(float(sys.argv[1]) / 1000, float(sys.argv[2]), sys.argv[3], sys.argv[4:])
