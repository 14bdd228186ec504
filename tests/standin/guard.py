"""Refuses every connection and name look-up that would leave this machine.

It imports only the standard library, because every Python subprocess of a test loads it first.
"""

import os
import socket
import sys
from functools import cache
from ipaddress import ip_address
from pathlib import Path

LOG_VARIABLE = "LEARNOBS_GUARD_LOG"
_LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
_SENDS = {"socket.connect", "socket.sendto", "socket.sendmsg"}


class OutsideAccess(BaseException):
    """Not an ``Exception``, since the IBM client swallows those."""


@cache
def install():
    sys.addaudithook(_audit)


def _audit(event, args):
    if event in _LOOKUPS:
        host = args[0]
    elif event == "socket.getnameinfo":
        host = args[0][0]
    elif event in _SENDS and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if not _is_local(host):
        if log := os.environ.get(LOG_VARIABLE):
            with Path(log).open("a") as file:
                file.write(f"{event} {host}\n")
        raise OutsideAccess(f"A test tried {event} on {host}.")


def _is_local(host):
    name = host.decode() if isinstance(host, bytes) else host
    if name in (None, "", "localhost", socket.gethostname()):
        return True
    try:
        address = ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified
