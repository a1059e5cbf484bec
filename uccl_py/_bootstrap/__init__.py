"""How the ranks of a communicator find each other and choose their devices.

A communicator starts in four steps, and each has its modules:

1. A rank learns its number, and where rank 0 is: `launchers` reads that into a `job.Job`.
2. The ranks meet at a `rendezvous`, which is either rank 0's `bootstrap_socket`
   (`socket_rendezvous`) or the caller's key-value store (`store_rendezvous`).
3. Each rank opens an endpoint. `placement` chooses its device, from the host's `pci` tree and IP
   `addresses`, and `rails` checks that the chosen devices reach each other.
4. The ranks all-gather their endpoints' handles through the rendezvous, and then close it.
"""
