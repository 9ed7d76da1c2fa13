"""Runs in Synapse's virtualenv, and calls Synapse's own storage code for `storage.Storage`.

Reads a JSON array of a step's name and arguments from each line of input, and answers with a line of JSON.
"""

import importlib
import json
import sys
import threading
from types import SimpleNamespace
from typing import Any


def load(module: str, name: str) -> Any:
    """Synapse and Twisted are not installed where the types are checked."""
    return getattr(importlib.import_module(module), name)


class Steps:
    def __init__(self, homeserver: Any) -> None:
        self.stores, self.purge = homeserver.get_datastores(), homeserver.get_storage_controllers().purge_events
        self.persists: dict[int, Any] = {}

    async def bump(self, group: int) -> bool:
        """Whether the group is still there."""
        return not await self.stores.state_deletion.check_state_groups_and_bump_deletion({group})

    async def read_state(self, group: int) -> list[tuple[str, str, str]]:
        everything = load("synapse.types.state", "StateFilter").all()
        states = await self.stores.state._get_state_groups_from_groups([group], everything)
        return [(kind, key, event) for (kind, key), event in states[group].items()]

    async def new_delta(self, room: str, parent: int) -> Any:
        return await self.stores.state.store_state_group("$new", room, parent, {("m.room.topic", ""): "$new"}, None)

    async def begin_persist(self, group: int) -> None:
        event = SimpleNamespace(internal_metadata=SimpleNamespace(is_outlier=lambda: False))
        context = SimpleNamespace(rejected=None, state_group=group, state_group_before_event=None)
        self.persists[group] = self.stores.state_deletion.persisting_state_group_references([(event, context)])
        await self.persists[group].__aenter__()

    async def end_persist(self, group: int) -> None:
        await self.persists.pop(group).__aexit__(None, None, None)

    async def resync_event(self, event_id: str, group: int) -> None:
        metadata = SimpleNamespace(is_outlier=lambda: False)
        event = SimpleNamespace(event_id=event_id, internal_metadata=metadata, rejected_reason=None)
        context = SimpleNamespace(rejected=None, state_group=group)
        await self.stores.main.update_state_for_partial_state_event(event, context)

    async def delete_room_state(self, room: str) -> None:
        await self.stores.state.purge_room_state(room)

    async def run_deleter(self) -> None:
        await self.purge._delete_state_groups_loop()

    async def run_background_updates(self, batch_size: int | None = None) -> None:
        """Without their rests. Left to itself, Synapse sizes each batch by the time of those before."""
        updates = self.stores.state.db_pool.updates
        if batch_size:
            updates.update_duration_ms, updates.minimum_background_batch_size = 0, batch_size
        while not await updates.do_next_background_update(sleep=False):
            pass


def main(config_path: str) -> None:
    config = load("synapse.config.homeserver", "HomeServerConfig")()
    with open(config_path) as file:
        config.parse_config_dict(json.load(file), "", "")
    homeserver = load("synapse._scripts.update_synapse_database", "MockHomeserver")(config)
    homeserver.setup()
    steps, reactor = Steps(homeserver), homeserver.get_reactor()

    async def answer(name: str, *args: object) -> None:
        try:
            reply = {"result": await getattr(steps, name)(*args)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), flush=True)

    # Older releases have only the function.
    function = load("synapse.metrics.background_process_metrics", "run_as_background_process")
    in_background = getattr(homeserver, "run_as_background_process", function)

    def listen() -> None:
        for line in sys.stdin:
            reactor.callFromThread(in_background, "step", answer, *json.loads(line))
        reactor.callFromThread(reactor.stop)

    threading.Thread(target=listen, daemon=True).start()
    print(json.dumps({"result": "ready"}), flush=True)
    reactor.run()


if __name__ == "__main__":
    main(sys.argv[1])
