"""Run a bash script in which one process does the work of each `refimpl`.

Imports and loading take ten times as long as a small command's work.
"""

import json
import os
import shlex
import socket
import subprocess
import sys

from refimpl.cli import main
from refimpl.embedding import embedder

CLIENT = """
import json, os, socket, sys
line = socket.socket(fileno=int(sys.argv[1]))
socket.send_fds(line, [json.dumps([os.getcwd(), sys.argv[2:]]).encode()], [1, 2])
sys.exit(line.recv(1)[0])
"""

loaded, load = [], embedder.load


def load_once(*args):
    """The script uses one embedding model."""
    loaded[:] = loaded or [load(*args)]
    return loaded[0]


embedder.load = load_once
ours, theirs = socket.socketpair()
client = shlex.join([sys.executable, "-S", "-c", CLIENT, str(theirs.fileno())])
script = f'refimpl() {{ {client} "$@"; }}\n{sys.argv[1]}'
shell = subprocess.Popen(["bash", "-ec", script], pass_fds=[theirs.fileno()])
theirs.close()
while True:
    message, streams, *_ = socket.recv_fds(ours, 2**16, 2)
    if not message:
        sys.exit(shell.wait())
    folder, argv = json.loads(message)
    os.chdir(folder)
    with open(streams[0], "w") as out, open(streams[1], "w") as errors:
        sys.stdout, sys.stderr = out, errors
        status = main(argv)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    ours.send(bytes([status]))
