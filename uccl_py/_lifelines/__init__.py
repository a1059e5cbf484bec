"""How an endpoint learns at once that a peer's process has died.

Silence may be a pause, and an ICMP error or a TCP reset may come from a firewall. But only the
peer's own kernel ends a TCP connection in good order, and it does so when the process dies. So an
endpoint keeps an idle connection, a lifeline, to each peer that it watches. If that ends in good
order and without a goodbye, the engine is told that the peer has died.

A kernel resets a connection that has unread bytes, which would hide the death. So after the
greeting, the end that dialled sends nothing but its goodbye, and only a dialler that asks for news
of other deaths gets any. Ranks ask, and so each of two neighbours dials the other.

- `lifelines` decides whom to dial and to admit, and what the end of a connection means.
- `link` is one connection and the bytes on it.
- `loop` is the thread that serves them.
"""
