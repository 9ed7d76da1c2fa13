"""Three real Synapses that federate on loopback. Each may reach the other two, and nothing else."""

import http.client
import json
import random
import secrets
import socket
import ssl
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import psycopg

from pg_test.support.api import ADMIN, CLIENT, Api, Json, User
from pg_test.support.database import Database
from pg_test.support.homeserver import Homeserver, virtualenv
from pg_test.support.synapse_config import MAIN
from pg_test.support.waiting import Params, wait_until

T = TypeVar("T")
LOOPBACK = "127.0.0.1"
PATIENCE = 300  # seconds, for anything that an outage may hold up


class Abandoned(Exception):
    """Ends the threads that still use the servers, after a failure elsewhere."""


class Node:
    """One server, and its users. Any thread may use it, also while its PostgreSQL restarts."""

    def __init__(self, role: str, db: Database, port: int, workers: bool) -> None:
        self.role, self.db, self.port = role, db, port
        self.name = f"localhost:{port}"  # Synapse applies ip_range_whitelist to names only
        self.homeserver = Homeserver(db, workers=workers)
        self.users: list[User] = []
        self.is_abandoned = False

    def configure(self, nodes: list["Node"]) -> None:
        certificate = str(self.homeserver.directory / "loopback.pem")
        request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
        subprocess.run([*request, "-keyout", certificate, "-out", certificate], check=True, capture_output=True)

        def edit(process: str, settings: Json) -> None:
            listener = {"port": self.port, "bind_addresses": [LOOPBACK], "type": "http", "tls": True}
            if process == MAIN:
                settings["listeners"].append(listener | {"resources": [{"names": ["federation"]}]})
            if self.role != "ours":
                settings |= dict.fromkeys(("push", "stats"), {"enabled": False})  # which only saves time
                settings |= {"enable_search": False, "update_user_directory_from_worker": "none"}
                settings["log_config"] = str(Path(__file__).with_name("warnings_only.yaml"))
            settings["rc_joins"]["remote"] = settings["rc_joins"]["local"]
            settings |= {
                "server_name": self.name,
                "tls_certificate_path": certificate,
                "tls_private_key_path": certificate,
                "federation_verify_certificates": False,
                "federation_domain_whitelist": [node.name for node in nodes],
                "ip_range_blacklist": ["0.0.0.0/0", "::/0"],
                "ip_range_whitelist": [LOOPBACK],
                "federation": {
                    "destination_min_retry_interval": "1s",
                    "destination_max_retry_interval": "2s",
                    "max_long_retry_delay": "2s",
                },
                "rc_federation": {"sleep_limit": 100_000, "reject_limit": 100_000, "concurrent": 100},
            }

        self.homeserver.config = edit

    @property
    def api(self) -> Api:
        return self.homeserver.api

    def insist(self, attempt: Callable[[], T | None], what: str, timeout: float = PATIENCE) -> T:
        """Try until it gives something true, at a pace that leaves a small machine to the servers."""

        def paced() -> T | None:
            if self.is_abandoned:
                raise Abandoned
            if not (result := attempt()):
                time.sleep(0.4)
            return result

        return wait_until(paced, what, timeout)

    def rows(self, query: str, params: Params = None) -> list[Any]:
        def attempt() -> tuple[list[Any]] | None:
            try:
                with psycopg.connect(self.db.dsn, autocommit=True) as connection:
                    return (connection.execute(query, params).fetchall(),)
            except psycopg.OperationalError:
                return None

        return self.insist(attempt, f"the database of {self.role}")[0]

    def need(self, user: User, method: str, path: str, body: Json | None = None) -> Json:
        try:
            return self.insist(
                lambda: self.api.call(user, method, path, body), f"{self.role} to answer {method} {path}"
            )
        except TimeoutError as error:
            raise TimeoutError(f"{error}; last: {self.api.errors[-1:]}") from None

    def new_user(self) -> User:
        def attempt() -> User | None:
            try:
                return self.api.register(f"{self.role}-{secrets.token_hex(4)}")
            except RuntimeError:
                return None

        return self.insist(attempt, f"{self.role} to register a user")

    def join(self, user: User, room: str, via: "Node") -> bool:
        if self.api.call(user, "POST", f"{CLIENT}/join/{quote(room)}?server_name={via.name}"):
            user.joined.add(room)
        return room in user.joined

    def leave(self, user: User, room: str) -> None:
        self.api.call(user, "POST", f"{CLIENT}/rooms/{room}/leave")
        user.joined.discard(room)

    def say(self, user: User, room: str) -> Json:
        path = f"{CLIENT}/rooms/{room}/send/m.room.message/{secrets.token_hex(8)}"
        return self.api.call(user, "PUT", path, {"msgtype": "m.text", "body": "hello"})

    def chatter(self, dice: random.Random, rooms: list[str], steps: int, newcomers: float) -> None:
        """In rooms that this server is in, of which the first are the busiest. What fails is not tried again."""
        for _ in range(steps):
            (room,) = dice.choices(rooms, [1 / n**2 for n in range(1, len(rooms) + 1)])
            members, path, roll = [u for u in self.users if room in u.joined], f"{CLIENT}/rooms/{room}", dice.random()
            if not members or dice.random() < newcomers:
                if not (outsiders := [user for user in self.users if room not in user.joined]):
                    self.users += (outsiders := [self.new_user()])
                self.join(dice.choice(outsiders), room, self)
                continue
            user = dice.choice(members)
            if roll < 0.1:
                self.leave(user, room)
            elif roll < 0.5:
                member = {"membership": "join", "displayname": secrets.token_hex(4)}
                self.api.call(user, "PUT", f"{path}/state/m.room.member/{user.id}", member)
            elif roll < 0.6:  # Synapse stores the group, and then refuses the event
                self.api.call(user, "PUT", f"{path}/state/m.room.topic", {"topic": "no"}, expect=403)
            else:
                self.say(user, room)

    def scroll_back(self, room: str, pages: int) -> None:
        """Makes the server fetch the history that it lacks."""
        token = ""
        for _ in range(pages):
            page = self.api.call(self.api.admin, "GET", f"{CLIENT}/rooms/{room}/messages?dir=b&limit=50{token}")
            if "end" not in page:
                return
            token = f"&from={page['end']}"

    def whole_history(self, room: str) -> dict[str, Json]:
        """What a client gets by scrolling back, by id. Synapse fetches a little at a time, so it goes again until
        nothing is new.
        """
        seen: dict[str, Json] = {}
        path = f"{CLIENT}/rooms/{quote(room)}/messages?dir=b&limit=100"
        while True:
            before, token = len(seen), ""
            while "end" in (page := self.need(self.api.admin, "GET", path + token)):
                seen |= {event["event_id"]: event for event in page["chunk"]}
                token = f"&from={page['end']}"
            if len(seen) == before:
                return seen

    def has_caught_up(self) -> bool:
        return not self.rows("SELECT FROM partial_state_rooms UNION ALL SELECT FROM federation_inbound_events_staging")

    def current_state(self, room: str) -> set[str]:
        return {event["event_id"] for event in self.need(self.api.admin, "GET", f"{ADMIN}/rooms/{room}/state")["state"]}


class Federation:
    """Runs within a `with` block, on three databases with Synapse's empty schema. `workers` is for ours."""

    def __init__(self, old: Database, peer: Database, ours: Database, workers: bool = False) -> None:
        self._stack = ExitStack()
        with ExitStack() as probes:  # held together, so that the ports differ
            ports = [probes.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(3)]
        self.nodes = list(map(Node, ("old", "peer", "ours"), (old, peer, ours), ports, (False, False, workers)))
        self.old, self.peer, self.ours = self.nodes

    def each(self, action: Callable[[Node], object], *nodes: Node) -> None:
        """On these servers, or all, at the same time."""
        if self.ours.is_abandoned:
            raise Abandoned
        with ThreadPoolExecutor() as pool:
            list(pool.map(action, nodes or self.nodes))

    def abandon(self) -> None:
        for node in self.nodes:
            node.is_abandoned = True

    def send_as_peer(self, version: str, event: Json) -> str | None:
        """Hand ours an event that peer's Synapse would not make. Gives its id, unless ours did not take it."""
        uri = f"/_matrix/federation/v1/send/{secrets.token_hex(8)}"
        assert self._signer.stdin and self._signer.stdout
        request = {"method": "PUT", "uri": uri, "destination": self.ours.name}
        print(json.dumps([version, event, request]), file=self._signer.stdin, flush=True)
        body, key, signature = json.loads(self._signer.stdout.readline())
        header = f'X-Matrix origin="{self.peer.name}",destination="{self.ours.name}",key="{key}",sig="{signature}"'
        context = ssl.create_default_context(cafile=self.ours.homeserver.directory / "loopback.pem")
        context.check_hostname = False
        connection = http.client.HTTPSConnection(LOOPBACK, self.ours.port, timeout=60, context=context)
        try:
            connection.request("PUT", uri, json.dumps(body), {"Authorization": header})
            results: Json = json.load(connection.getresponse()).get("pdus", {})
        except (OSError, ValueError, http.client.HTTPException):
            return None
        finally:
            connection.close()
        return next((event_id for event_id, error in results.items() if not error), None)

    def __enter__(self) -> "Federation":
        with ExitStack() as stack:
            for node in self.nodes:
                stack.callback(node.homeserver.close)
                node.configure(self.nodes)
            script, key = Path(__file__).with_name("event_signer.py"), self.peer.homeserver.directory / "signing.key"
            command = [*map(str, (virtualenv() / "bin/python", "-I", script, self.peer.name, key))]
            pipe = subprocess.PIPE
            self._signer = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True))
            self.each(lambda node: node.homeserver.start())
            self.each(lambda node: node.api)  # registers its administrator
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
