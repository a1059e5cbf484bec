"""TCP sockets whose own port is within UCCL_PY_PORT_RANGE."""

import errno
import secrets
import socket
from collections.abc import Callable, Mapping
from typing import Any

ANY_PORT = range(1)


def port_range(in_force: Mapping[str, Any]) -> range:
    """The ports that these settings allow. Without a limit that is 0, for the kernel's choice."""
    if not in_force["port_range"]:
        return ANY_PORT
    first, last = map(int, in_force["port_range"].split("-"))
    return range(first, last + 1)


def on_free_port(ports: range, attempt: Callable[[int], socket.socket]) -> socket.socket:
    """The socket that `attempt` makes with the first port that is not in use."""
    # From a random start, or the ranks of a host would all work through the same ports.
    start = secrets.randbelow(len(ports))
    for step in range(len(ports)):
        try:
            return attempt(ports[start - step])
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    widen = "net.ipv4.ip_local_port_range"
    if ports != ANY_PORT:
        widen = f"UCCL_PY_PORT_RANGE, which is {ports[0]}-{ports[-1]}"
    raise OSError(errno.EADDRINUSE, f"there is no free TCP port; widen {widen}")


def listen(host: str, port: int) -> socket.socket:
    """The host "" is every interface, in both address families."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=both)


def listen_within(host: str, ports: range) -> socket.socket:
    return on_free_port(ports, lambda port: listen(host, port))
