"""Gives a command in a new process a fork server that has its imports already. See `warm_server` in conftest.py."""

import os
import socket
import sys

from converter_tests.case import forking


def serve(address):
    """In a worker: for each caller, fork a copy that serves it as its own fork server would."""
    listener = socket.create_server(address, family=socket.AF_UNIX)
    while True:
        with listener.accept()[0] as caller:
            _, descriptors, _, _ = socket.recv_fds(caller, 1, 2)
            if os.fork() == 0:
                try:
                    os.setsid()
                    sys.argv[1:] = map(str, descriptors)
                    forking.serve()
                finally:
                    os._exit(0)
            for descriptor in descriptors:
                os.close(descriptor)
