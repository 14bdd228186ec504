"""The stand-in for IBM in a process of its own, so that its work is not measured."""

import multiprocessing
import os
from contextlib import contextmanager

from tests.standin.isolation import isolate


def serve_standin(connection):
    """Send the stand-in's environment, and serve until a message arrives."""
    from tests.standin.server import StandIn

    with StandIn(queued_polls=0) as service:
        connection.send(service.environment)
        connection.recv()


@contextmanager
def start_standin():
    """Install the socket guard, and direct the Runtime client to a new stand-in.

    Enter this before ``qiskit_ibm_runtime`` is imported. The job store is a temporary directory.
    """
    isolate()
    context = multiprocessing.get_context("spawn")
    connection, server_connection = context.Pipe()
    server = context.Process(target=serve_standin, args=[server_connection], daemon=True)
    server.start()
    server_connection.close()
    os.environ.update(connection.recv())
    try:
        yield
    finally:
        connection.send("stop")
        server.join()
