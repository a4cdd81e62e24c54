"""The inside of the fork server. It only ever imports and forks: a conversion or a threaded torch operation here would
hang the children.
"""

import contextlib
import gc
import importlib
import os
import socket
import sys
from collections.abc import Iterable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recvfds

from ..sources import user_code
from . import process


def _import(names: Iterable[str]) -> None:
    modules_before = len(sys.modules)
    for name in names:
        # A broken package fails again in the worker, where the error belongs to a case.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    if len(sys.modules) != modules_before:
        user_code.users_modules()  # so that no worker need look at the libraries again


def serve() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    connection = Connection(os.dup(control.fileno()))
    process.die_with_parent(int(sys.argv[2]))
    del sys.argv[1:]
    gc.disable()  # imports make next to no garbage, and collecting during them costs a fifth of their time
    while True:
        command, *arguments = connection.recv()
        if command == "reap":
            connection.send(os.waitstatus_to_exitcode(os.waitpid(arguments[0], 0)[1]))
            continue
        if command == "import":
            _import(arguments)
            continue
        preload, sys.path[:], environ, directory = arguments
        channel, lifeline = recvfds(control, 2)
        _import(preload)
        gc.freeze()
        pid = os.fork()
        if pid == 0:
            try:
                connection.close()
                control.close()
                os.chdir(directory)
                os.environ.clear()
                os.environ.update(environ)
                process.serve(channel, lifeline)
            finally:
                os._exit(1)
        os.close(channel)
        os.close(lifeline)
        connection.send(pid)
