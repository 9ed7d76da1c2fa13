"""Synapse's configuration. It listens on Unix sockets and contacts nothing. Every secret is for tests only."""

import base64
import hashlib
from pathlib import Path

from pg_test.support.api import SECRET, Json
from pg_test.support.database import OWNER, Database

SERVER_NAME = "example.org"
MAIN, PERSISTER, SYNC = "master", "persister", "sync"
SIGNING_KEY = f"ed25519 a_test {base64.b64encode(hashlib.sha256(SECRET.encode()).digest()).decode()}\n"


def client_socket(directory: Path, process: str) -> Path:
    return directory / f"{process}.client"


def redis_socket(directory: Path, process: str) -> Path:
    return directory / f"{process}.redis"


def database_settings(db: Database, application_name: str = "synapse") -> Json:
    env = db.cluster.env
    args = {"host": env["PGHOST"], "port": int(env["PGPORT"]), "dbname": db.name, "user": OWNER}
    return {"name": "psycopg2", "args": args | {"application_name": application_name}}


def settings(db: Database, directory: Path, process: str, workers: bool) -> Json:
    """One process's whole configuration."""
    unlimited = {"per_second": 100_000, "burst_count": 100_000}
    config: Json = {
        "server_name": SERVER_NAME,
        "public_baseurl": f"https://{SERVER_NAME}/",
        "signing_key_path": str(directory / "signing.key"),
        "media_store_path": str(directory / "media"),
        "bcrypt_rounds": 4,
        "rc_login": dict.fromkeys(("address", "account", "failed_attempts"), unlimited),
        "rc_joins": {"local": unlimited},
        "rc_invites": dict.fromkeys(("per_room", "per_user", "per_issuer"), unlimited),
        "rc_presence": {"per_user": unlimited},
    }
    if db.main is db:
        config["database"] = database_settings(db)
    else:
        halves = {"main": db.main, "state": db}
        config["databases"] = {
            store: database_settings(half) | {"data_stores": [store]} for store, half in halves.items()
        }
    config |= dict.fromkeys(("rc_message", "rc_registration", "rc_joins_per_room", "rc_room_creation"), unlimited)
    config |= dict.fromkeys(("registration_shared_secret", "macaroon_secret_key", "form_secret"), SECRET)
    config |= {name: [] for name in ("trusted_key_servers", "federation_domain_whitelist", "pusher_instances")}
    config |= dict.fromkeys(("report_stats", "url_preview_enabled"), False)

    listeners = [{"path": str(client_socket(directory, process)), "type": "http", "resources": [{"names": ["client"]}]}]
    if workers:
        replication = {name: {"path": str(directory / f"{name}.replication")} for name in (MAIN, PERSISTER, SYNC)}
        listeners.append({**replication[process], "type": "http", "resources": [{"names": ["replication"]}]})
        config["instance_map"] = {"main": replication[MAIN], PERSISTER: replication[PERSISTER]}
        config["stream_writers"] = {"events": [MAIN, PERSISTER]}
        config["redis"] = {"enabled": True, "path": str(redis_socket(directory, process))}
    if process == MAIN:
        return config | {"listeners": listeners}
    worker = {"worker_app": "synapse.app.generic_worker", "worker_name": process, "worker_listeners": listeners}
    return config | worker | {"listeners": []}
