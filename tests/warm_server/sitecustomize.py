"""Python runs this as it starts. In a process that is to be a fork server, it leaves the work to a warm copy."""

import os
import socket
import sys

if "converter_tests.case.forking" in "".join(sys.orig_argv[2:3]):
    descriptors = [int(word) for word in sys.orig_argv[3:5]]
    with socket.socket(socket.AF_UNIX) as warm:
        warm.connect(os.environ["WARM_SERVER"])
        socket.send_fds(warm, [b"."], descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        warm.recv(1)  # until the copy ends
    os._exit(0)
