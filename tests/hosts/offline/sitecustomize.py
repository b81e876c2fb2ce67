"""On the PYTHONPATH of every host process: records and blocks any connection to another machine."""

import os
import sys


def block_remote_addresses(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        address = arguments[0] if "get" in event else arguments[1]
        host = address[0] if isinstance(address, tuple) else address if "get" in event else None
        if host not in (None, "127.0.0.1", "::1", "localhost"):
            with open(os.environ["MEDSEG_REACHED"], "a") as file:
                print(event, address, file=file)
            raise OSError("offline")


sys.addaudithook(block_remote_addresses)
