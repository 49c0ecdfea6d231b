"""torchrun, with its store on loopback in place of every interface."""

import functools
import socket
import sys

from torch.distributed.elastic.rendezvous import static_tcp_rendezvous
from torch.distributed.run import main

listener = socket.create_server(("127.0.0.1", 0))
address = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
static_tcp_rendezvous.TCPStore = functools.partial(
    static_tcp_rendezvous.TCPStore, master_listen_fd=listener.detach()
)
main([*address, *sys.argv[1:]])
