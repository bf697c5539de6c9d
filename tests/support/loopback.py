"""An audit hook that keeps a process off the network."""

import ipaddress
import os


def is_loopback(host):
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def refuse_other_hosts(event, arguments):
    """Sees Python's sockets only: gRPC and pyarrow open their own."""
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo" and arguments[0] and arguments[1]:
        host = os.fsdecode(arguments[0])
    else:
        return
    if not is_loopback(host):
        # Not an OSError, which clients would retry.
        raise RuntimeError(f"Tests may reach loopback only, not {host}")
