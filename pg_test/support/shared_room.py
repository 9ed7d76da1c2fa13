"""A room that three federating servers are in."""

import secrets
from urllib.parse import quote

from pg_test.support.api import CLIENT, Json
from pg_test.support.federation import Federation, Node

NOTE = "org.example.note"  # state that every member may set


class SharedRoom:
    """By default `old` makes it, and each server's administrator joins."""

    def __init__(self, federation: Federation, *members: Node, creator: Node | None = None, **options: object) -> None:
        self.federation, self.old, self.ours = federation, federation.old, federation.ours
        levels = {"events": {NOTE: 0}, "invite": 0}
        self.creator = creator or self.old
        self.id = self.creator.api.create_room(
            self.creator.api.admin, room_version="10", power_level_content_override=levels, **options
        )
        self.path = f"{CLIENT}/rooms/{quote(self.id)}"
        self.join(*members or (federation.peer, self.ours))

    def join(self, *nodes: Node) -> None:
        for node in nodes:
            node.insist(lambda node=node: node.join(node.api.admin, self.id, self.creator), "a join")  # type: ignore[misc]
            node.insist(node.has_caught_up, "the room's full state")

    def has(self, event: str, node: Node | None = None) -> bool:
        return bool((node or self.ours).rows("SELECT FROM events WHERE event_id = %s", [event]))

    def wait_for(self, event: str, node: Node | None = None) -> str:
        self.ours.insist(lambda: self.has(event, node), "an event to arrive", 30)
        return event

    def say(self, count: int, node: Node | None = None) -> list[str]:
        """By default from `old`. Waits until ours has them."""
        api = (node or self.old).api
        events = [api.send(api.admin, self.id, f"message {secrets.token_hex(4)}") for _ in range(count)]
        self.wait_for(events[-1])
        return events

    def set_state(self, kind: str, content: Json) -> str:
        answer = self.old.need(self.old.api.admin, "PUT", f"{self.path}/state/{kind}", content)
        return self.wait_for(answer["event_id"])

    def forge(self, after: str, kind: str = "m.room.message", **fields: object) -> str:
        """An event of peer's administrator that follows only this one, and that only ours is given."""
        sender = self.federation.peer.api.admin.id
        auth = self.ours.rows(
            """SELECT event_id FROM current_state_events WHERE room_id = %s
               AND (type IN ('m.room.create', 'm.room.power_levels') OR (type, state_key) = ('m.room.member', %s))""",
            [self.id, sender],
        )
        ((depth, sent),) = self.ours.rows("SELECT depth, origin_server_ts FROM events WHERE event_id = %s", [after])
        event = {"room_id": self.id, "sender": sender, "type": kind, "content": {"msgtype": "m.text", "body": "late"}}
        event |= {"auth_events": [id for (id,) in auth], "prev_events": [after], "depth": depth + 1}
        event_id = self.federation.send_as_peer("10", event | {"origin_server_ts": sent + 1} | fields)
        if not event_id:
            raise RuntimeError("ours did not take the event")
        return event_id

    def age(self, days: int = 200) -> None:
        """As if ours had received all its events so far that long ago."""
        query = "UPDATE events SET received_ts = received_ts - %s * 86400000::bigint WHERE room_id = %s RETURNING 1"
        self.ours.rows(query, [days, self.id])

    def bodies(self) -> set[str]:
        """The ids of the messages whose text a client of ours gets by scrolling back."""
        return {event_id for event_id, event in self.ours.whole_history(self.id).items() if "body" in event["content"]}
