"""torchrun, with its store on loopback in place of every interface. It runs where distrepro is not."""

import socket
import sys
from typing import Any

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous
from torch.distributed.run import main

listener = socket.create_server(("127.0.0.1", 0))


def store_on_loopback(*arguments: Any, **keywords: Any) -> TCPStore:
    keywords["master_listen_fd"] = listener.detach()
    try:
        return TCPStore(*arguments, **keywords)
    except NotImplementedError:  # the usual server of torch 2.6 and 2.7 takes no socket
        return TCPStore(*arguments, **{**keywords, "use_libuv": False})


static_tcp_rendezvous.TCPStore = store_on_loopback
main(["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}", *sys.argv[1:]])
