"""Runs in Synapse's virtualenv, and signs events as a server of `federation.Federation`.

Reads a JSON array of a room version, an event and a request from each line of input. Answers with a line of JSON: the
request's body, which holds the signed event, and the request's signature.
"""

import importlib
import json
import sys


def main(server_name: str, key_path: str) -> None:
    # These are not installed where the types are checked.
    keys, signing, versions, events = map(
        importlib.import_module,
        ("signedjson.key", "signedjson.sign", "synapse.api.room_versions", "synapse.crypto.event_signing"),
    )
    with open(key_path) as file:
        (key,) = keys.read_signing_keys(file)
    for line in sys.stdin:
        version, event, request = json.loads(line)
        events.add_hashes_and_signatures(versions.KNOWN_ROOM_VERSIONS[version], event, server_name, key)
        body = {"origin": server_name, "origin_server_ts": event["origin_server_ts"], "pdus": [event]}
        signed = signing.sign_json(request | {"origin": server_name, "content": body}, server_name, key)
        ((key_id, signature),) = signed["signatures"][server_name].items()
        print(json.dumps([body, key_id, signature]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
