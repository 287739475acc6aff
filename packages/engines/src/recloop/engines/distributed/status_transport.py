"""An all-gather of one small Python object per rank, with an optional timeout."""

import contextlib
import datetime
import pickle
import tempfile
from multiprocessing.connection import Client, Connection, Listener
from typing import Protocol

import torch
from torch import Tensor

from recloop.core import workers
from recloop.core.launchers.job import LostWorkerError


class StatusTransport(Protocol):
    def all_gather[T](self, value: T, timeout_s: float | None = None) -> list[T]:
        """Return the values of all ranks, in rank order.

        Raises:
            RuntimeError: If a rank disconnects or does not respond within `timeout_s`.
        """


class UnixSocketTransport:
    """One Unix socket per pair of ranks, so the last rank to arrive never blocks.

    Gloo communicates through a background thread, which adds about 1 ms on busy cores. All ranks
    send before they receive, so a value must fit in the socket buffer (about 200 kB).
    """

    def __init__(self, connections: list[Connection]) -> None:
        self._connections = connections
        self._rank = workers.get_rank()

    def all_gather[T](self, value: T, timeout_s: float | None = None) -> list[T]:
        try:
            for connection in self._connections:
                connection.send_bytes(pickle.dumps(value))
            values = [
                pickle.loads(_receive_bytes(connection, timeout_s))
                for connection in self._connections
            ]
        except (OSError, EOFError) as error:
            for connection in self._connections:
                connection.close()
            raise LostWorkerError from error
        values.insert(self._rank, value)
        return values


def _receive_bytes(connection: Connection, timeout_s: float | None) -> bytes:
    if timeout_s is not None and not connection.poll(timeout_s):
        raise TimeoutError
    return connection.recv_bytes()


class GlooTransport:
    """Point-to-point Gloo messages, because a pending collective cannot be abandoned."""

    def __init__(self) -> None:
        self._group = workers.get_host_group("engines")
        self._rank = workers.get_rank()

    def all_gather[T](self, value: T, timeout_s: float | None = None) -> list[T]:
        payload = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        lengths = [torch.tensor(len(payload)) for _ in range(workers.get_world_size())]
        self._exchange_tensors(lengths, timeout_s)
        payloads = [payload.new_empty(int(length)) for length in lengths]
        payloads[self._rank] = payload
        self._exchange_tensors(payloads, timeout_s)
        return [pickle.loads(payload.numpy().data) for payload in payloads]

    def _exchange_tensors(self, tensors: list[Tensor], timeout_s: float | None) -> None:
        """Send this rank's entry of `tensors` to all peers, and receive theirs in place."""
        peers = [rank for rank in range(len(tensors)) if rank != self._rank]
        requests = [self._group.recv([tensors[peer]], peer, 0) for peer in peers]
        requests += [self._group.send([tensors[self._rank]], peer, 0) for peer in peers]
        for request in requests:
            if timeout_s is None:
                request.wait()
            else:
                request.wait(datetime.timedelta(seconds=timeout_s))


def create_transport(exit_stack: contextlib.ExitStack) -> StatusTransport:
    """Connect all ranks by Unix sockets if possible, and otherwise by Gloo.

    All ranks must call this. The sockets are created in directories that only the current user
    can access, and `exit_stack` closes the connections.
    """
    rank = workers.get_rank()
    world_size = workers.get_world_size()
    if world_size == 1:
        return UnixSocketTransport([])
    with contextlib.ExitStack() as rendezvous:
        listener = None
        with contextlib.suppress(OSError):
            directory = rendezvous.enter_context(tempfile.TemporaryDirectory(prefix="recloop-"))
            listener = rendezvous.enter_context(Listener(f"{directory}/link", backlog=world_size))
        addresses = workers.gather(listener.address if listener else None)

        lower_connections = []
        with contextlib.suppress(OSError):
            for address in filter(None, addresses[:rank]):
                connection = exit_stack.enter_context(Client(address))
                lower_connections.append(connection)
                connection.send(rank)
        is_connected = listener is not None and len(lower_connections) == rank
        if not all(workers.gather(is_connected)):
            return GlooTransport()

        assert listener is not None
        higher_connections = [
            exit_stack.enter_context(listener.accept()) for _ in range(rank + 1, world_size)
        ]
    higher_connections.sort(key=Connection.recv)  # each peer has sent its rank
    return UnixSocketTransport(lower_connections + higher_connections)
