"""Synapse's HTTP API, over a Unix socket."""

import hmac
import http.client
import json
import secrets
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pg_test.support.waiting import wait_until

SECRET = "made-up-for-tests"
CLIENT, ADMIN = "/_matrix/client/v3", "/_synapse/admin/v1"

Json = dict[str, Any]


@dataclass
class User:
    id: str
    token: str
    joined: set[str] = field(default_factory=set)


class UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: Path) -> None:
        super().__init__("localhost")
        self.path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(60)
        self.sock.connect(str(self.path))


class Api:
    """An unexpected answer is recorded in `errors`, and returned as {}. `seconds` has each request's duration."""

    def __init__(self, path: Path, admin: User | None = None) -> None:
        self.path = path
        self.seconds: list[float] = []
        self.errors: list[str] = []
        self.admin = admin or self.register(f"admin-{secrets.token_hex(4)}", admin=True)

    def call(self, user: User | None, method: str, path: str, body: Json | None = None, expect: int = 200) -> Json:
        headers = {"X-Forwarded-For": "127.0.0.1"} | ({"Authorization": f"Bearer {user.token}"} if user else {})
        connection = UnixConnection(self.path)
        start = time.monotonic()
        try:
            connection.request(method, path, None if method == "GET" else json.dumps(body or {}), headers)
            response = connection.getresponse()
            answer: Json = json.load(response)
            if response.status == expect:
                return answer
            self.errors.append(f"{method} {path}: {response.status} {answer}")
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.errors.append(f"{method} {path}: {error!r}")
        finally:
            connection.close()
            self.seconds.append(time.monotonic() - start)
        return {}

    def need(self, user: User | None, method: str, path: str, body: Json | None = None) -> Json:
        """A call that must give an answer other than {}."""
        if answer := self.call(user, method, path, body):
            return answer
        raise RuntimeError(f"no answer to {method} {path}: {self.errors[-1:]}")

    def register(self, name: str, admin: bool = False) -> User:
        nonce = self.need(None, "GET", f"{ADMIN}/register")["nonce"]
        signed = "\0".join((nonce, name, SECRET, "admin" if admin else "notadmin"))
        mac = hmac.new(SECRET.encode(), signed.encode(), "sha1").hexdigest()
        body = {"nonce": nonce, "username": name, "password": SECRET, "admin": admin, "mac": mac}
        answer = self.need(None, "POST", f"{ADMIN}/register", body)
        return User(answer["user_id"], answer["access_token"])

    def create_room(self, user: User, **options: object) -> str:
        return str(self.need(user, "POST", f"{CLIENT}/createRoom", {"preset": "public_chat"} | options)["room_id"])

    def send(self, user: User, room: str, text: str = "hello") -> str:
        path = f"{CLIENT}/rooms/{room}/send/m.room.message/{secrets.token_hex(8)}"
        return str(self.need(user, "PUT", path, {"msgtype": "m.text", "body": text})["event_id"])

    def rooms(self) -> list[Json]:
        rooms: list[Json] = self.need(self.admin, "GET", f"{ADMIN}/rooms?limit=1000000")["rooms"]
        return sorted(rooms, key=lambda room: room["room_id"])

    def timeline(self, room: str) -> list[str]:
        events, path = [], f"{ADMIN}/rooms/{room}/messages?dir=f&limit=500"
        page = self.call(self.admin, "GET", path)
        while page.get("chunk"):
            events += [event["event_id"] for event in page["chunk"]]
            page = self.call(self.admin, "GET", f"{path}&from={page['end']}") if "end" in page else {}
        return events

    def purge_history(self, room: str, up_to_event: str) -> None:
        body = {"purge_up_to_event_id": up_to_event, "delete_local_events": True}
        purge = self.need(self.admin, "POST", f"{ADMIN}/purge_history/{room}", body)["purge_id"]

        def status() -> Json:
            return self.need(self.admin, "GET", f"{ADMIN}/purge_history_status/{purge}")

        wait_until(lambda: status()["status"] != "active", f"the purge of {room}", timeout=120)
        if status()["status"] != "complete":
            raise RuntimeError(f"purging {room}: {status()}")
