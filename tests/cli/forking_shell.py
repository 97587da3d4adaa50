"""Run a bash script in which each `refimpl` is a new process, forked from one that has imported it.

The imports take ten times as long as a small command's work.
"""

import io
import json
import os
import shlex
import socket
import subprocess
import sys
from contextlib import redirect_stdout

from refimpl.cli import main

CLIENT = """
import json, os, socket, sys
line = socket.socket(fileno=int(sys.argv[1]))
socket.send_fds(line, [json.dumps([os.getcwd(), sys.argv[2:]]).encode()], [1, 2])
sys.exit(line.recv(1)[0])
"""

with redirect_stdout(io.StringIO()):
    main(["demo"])  # which loads the compiled kernels
    import refimpl.cli.evaluate
    import refimpl.cli.inspect
    import refimpl.cli.predict
    import refimpl.cli.store
    import refimpl.explanation  # noqa: F401

ours, theirs = socket.socketpair()
client = shlex.join([sys.executable, "-S", "-c", CLIENT, str(theirs.fileno())])
script = f'refimpl() {{ {client} "$@"; }}\n{sys.argv[1]}'
shell = subprocess.Popen(["bash", "-ec", script], pass_fds=[theirs.fileno()])
theirs.close()
while True:
    message, streams, *_ = socket.recv_fds(ours, 2**16, 2)
    if not message:
        sys.exit(shell.wait())
    if (child := os.fork()) == 0:
        folder, argv = json.loads(message)
        os.chdir(folder)
        os.dup2(streams[0], 1)
        os.dup2(streams[1], 2)
        os._exit(main(argv))
    for stream in streams:
        os.close(stream)
    ours.send(bytes([os.waitpid(child, 0)[1] != 0]))
