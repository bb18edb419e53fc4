"""Finds the store through which the processes of a job connect, and the address at which each listens."""

import datetime
import ipaddress
import os
import secrets
import socket
import time
from pathlib import Path

from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from lazuli import RankError, RankMismatchError, _settings
from lazuli.ranks import calls
from lazuli.ranks.place import JOB_FOLDER, Place

_LOOPBACK = "127.0.0.1"
_HANDSHAKE_POLL_SECONDS = 0.01


def in_folder(folder: str | Path) -> Store:
    """A file, so that a spawned job needs no port and its parent no thread, which a fork would lose."""
    return FileStore(str(Path(folder, "store")), -1)


def _route_to(host: str) -> str | None:
    """This host's address on the way to another. Nothing is sent."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError:
        return None


def _is_loopback(address: str | None) -> bool:
    return address is not None and ipaddress.ip_address(address).is_loopback


def listening_address(place: Place, master: str | None) -> str | None:
    """None leaves the choice to Gloo."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return None
    if _settings.text("LOCAL_WORLD_SIZE") == str(place.size):
        return _LOOPBACK
    address = _route_to(master) if master else None
    # A master's own name can lead to loopback, where other hosts would not find it.
    return None if _is_loopback(address) and master not in ("localhost", _LOOPBACK, "::1") else address


def master_of(store: Store) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


def _reach_master(place: Place, seconds: float) -> Store:
    host, port = _settings.text("MASTER_ADDR"), _settings.text("MASTER_PORT")
    if not port.isdecimal():
        raise RuntimeError(f"MASTER_PORT is {port!r}; a job with MASTER_ADDR needs a port's number")
    serves = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    if serves and master_is_local(host):
        try:
            listener = socket.create_server((_LOOPBACK, int(port))).detach()
        except OSError:
            serves = False  # init_process_group has made the server.
    limit = datetime.timedelta(seconds=seconds)
    store = TCPStore(host, int(port), None, serves, limit, False, True, listener)
    return PrefixStore("lazuli", store)


def master_is_local(host: str) -> bool:
    return host in ("localhost", _LOOPBACK)


def _left_key(rank: int) -> str:
    return f"left/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{rank}"


def say_left(place: Place) -> None:
    """For a rank that ends before it has connected, so that the others do not wait for it."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        _reach_master(place, seconds=2).set(_left_key(place.rank), "")


def _agree_on_attempt(store: Store, place: Place, call: str) -> str:
    """A name for this start of the job, since torchrun's store keeps the keys of earlier ones.

    Each rank asks with a new word, and rank 0 answers every word that it sees until all have confirmed.
    """
    word, deadline = secrets.token_hex(8), time.monotonic() + calls.timeout_seconds()
    store.set(f"asks/{place.rank}", word)
    absent = set(range(1, place.size)) if place.rank == 0 else {0}
    while absent:
        if place.rank == 0:
            absent = {rank for rank in absent if not store.check([f"{word}/confirms/{rank}"])}
            for key in (f"asks/{rank}" for rank in absent):
                if store.check([key]):
                    store.set(f"answers/{store.get(key).decode()}", word)
        elif store.check([f"answers/{word}"]):
            word = store.get(f"answers/{word}").decode()
            store.set(f"{word}/confirms/{place.rank}", "")
            break
        if left := [rank for rank in absent if store.check([_left_key(rank)])]:
            raise RankMismatchError(
                f"rank {place.rank} waits in {call}, but {calls.name_ranks(left)} "
                "finished without making that call"
            )
        if time.monotonic() > deadline:
            raise RankError(
                f"rank {place.rank} waited too long in {call} for {calls.name_ranks(absent)} to start. "
                "LAZULI_RANK_TIMEOUT sets this limit."
            )
        time.sleep(_HANDSHAKE_POLL_SECONDS)
    return word


def connect(place: Place, call: str) -> Store:
    """A store that holds nothing from any other job. Outside `spawn` this waits for other ranks."""
    if folder := os.environ.get(JOB_FOLDER):
        return in_folder(folder)
    store = _reach_master(place, calls.timeout_seconds())
    return PrefixStore(_agree_on_attempt(store, place, call), store)
