"""Two networks on this machine, with a delay between them. It needs root, and no support for netem in the kernel."""

import contextlib
import ctypes
import fcntl
import os
import queue
import struct
import subprocess
import threading
import time

NEAR, FAR = "10.77.0.1", "10.77.0.2"
_NEW_NETWORK, _SET_INTERFACE, _BARE_IP_PACKETS = 0x40000000, 0x400454CA, 0x1001


class SlowLink:
    delay_s = 0.0  # each way

    def __init__(self, holder):
        self.far_command = ["nsenter", "--target", str(holder), "--net"]
        ends = [_open_tunnel(name) for name in ("near", "far")]
        subprocess.run(["ip", "link", "set", "far", "netns", str(holder)], check=True)
        for name, address, prefix in (("near", NEAR, []), ("far", FAR, self.far_command)):
            setup = f"ip address add {address}/24 dev {name}; ip link set {name} up mtu 60000; ip link set lo up"
            subprocess.run([*prefix, "sh", "-ec", setup], check=True)
        for source, sink in (ends, ends[::-1]):
            packets = queue.SimpleQueue()
            threading.Thread(target=self._take, args=(source, packets), daemon=True).start()
            threading.Thread(target=self._deliver, args=(packets, sink), daemon=True).start()

    def _take(self, source, packets):
        with contextlib.suppress(OSError):
            while packet := os.read(source, 1 << 16):
                packets.put((time.monotonic() + self.delay_s, packet))

    @staticmethod
    def _deliver(packets, sink):
        with contextlib.suppress(OSError):
            for due, packet in iter(packets.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                os.write(sink, packet)


@contextlib.contextmanager
def slow_link():
    """This thread, and all that it starts from now on, are in the near network, and can reach only the far one."""
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield SlowLink(holder.pid)


def _open_tunnel(name):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _SET_INTERFACE, struct.pack("16sH", name.encode(), _BARE_IP_PACKETS))
    return descriptor
