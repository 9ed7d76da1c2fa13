"""A managed publication as a sync service uses it, and a logical slot that reads it through pgoutput."""

import io
import json
from typing import Any, NamedTuple

from psycopg import sql

from pg_test.support.database import OWNER, Database, Outcome
from pg_test.support.waiting import Connection

ACTIONS = {b"I": "insert", b"U": "update", b"D": "delete"}


class Change(NamedTuple):
    action: str
    table: str
    row: dict[str, str | None]  # the new row; for a delete, the old one


class Message(io.BytesIO):
    """One message of the logical replication protocol, version 1."""

    def number(self, size: int) -> int:
        return int.from_bytes(self.read(size), "big")

    def string(self) -> str:
        return b"".join(iter(lambda: self.read(1), b"\0")).decode()

    def relation(self) -> tuple[str, list[str]]:
        _schema, name, _identity = self.string(), self.string(), self.read(1)
        columns = []
        for _ in range(self.number(2)):
            _flags, column, _type = self.read(1), self.string(), self.read(8)
            columns.append(column)
        return name, columns

    def last_row(self) -> list[str | None]:
        values: list[str | None] = []
        while self.read(1):  # says whether a key, an old row or a new row follows
            count = self.number(2)
            values = [self.read(self.number(4)).decode() if self.read(1) == b"t" else None for _ in range(count)]
        return values


class Slot:
    """Goes with its database."""

    def __init__(self, db: Database, publication: str) -> None:
        self.db, self.name = db, f"{db.name}_slot"
        self.publication = sql.Identifier(publication).as_string()
        db.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [self.name])

    def messages(self) -> list[bytes]:
        """Consume all that is waiting."""
        query = """SELECT data FROM pg_logical_slot_get_binary_changes(
                       %s, NULL, NULL, 'proto_version', '1', 'publication_names', %s)"""
        return self.db.column(query, [self.name, self.publication])

    def changes(self) -> list[Change]:
        relations, changes = {}, []
        for message in map(Message, self.messages()):
            kind, oid = message.read(1), message.number(4)
            if kind == b"R":
                relations[oid] = message.relation()
            elif kind in ACTIONS:
                table, columns = relations[oid]
                changes.append(Change(ACTIONS[kind], table, dict(zip(columns, message.last_row(), strict=True))))
        return changes

    def ids(self) -> list[tuple[str, int]]:
        """The table and the column `id` of each change."""
        return [(change.table, int(change.row["id"] or 0)) for change in self.changes()]


class Service:
    """Acts as the database's owner, who is no superuser."""

    def __init__(self, db: Database, publication: str = "p") -> None:
        self.db, self.publication = db, publication
        self.narrows = db.cluster.major >= 15
        self._connection: Connection | None = None

    @classmethod
    def start(cls, db: Database, tables: str, publish: str = "", publication: str = "p", **options: Any) -> "Service":
        """Run the DDL in `tables`, create a publication with the clauses in `publish`, and hand it over."""
        db.set(publication_linger=0)
        db.execute(f"GRANT CREATE ON SCHEMA public TO {OWNER}")
        service = cls(db, publication)
        service.execute(tables)
        service.execute(f"CREATE PUBLICATION {sql.Identifier(publication).as_string()} {publish}")
        service.call("prune_publication_manage", **options)
        return service

    @property
    def connection(self) -> Connection:
        if self._connection is None or self._connection.closed:
            self._connection = self.db.connect(OWNER)
        return self._connection

    def execute(self, statements: str) -> None:
        self.connection.execute(statements)

    def call(self, function: str, *args: object, on: Connection | None = None, **named: object) -> Any:
        arguments = ["%s"] * (len(args) + 1) + [f"{name} => %s" for name in named]
        query = f"SELECT * FROM {function}({', '.join(arguments)})"
        (row,) = (on or self.connection).execute(query, [self.publication, *args, *named.values()]).fetchall()
        return row[0] if len(row) == 1 else row

    def add(self, shape: str, table: str, **options: Any) -> Any:
        return self.call("prune_shape_add", shape, table, **options)

    def remove(self, shape: str) -> Any:
        return self.call("prune_shape_remove", shape)

    def sync(self, shapes: object) -> Any:
        return self.call("prune_shapes_sync", json.dumps(shapes))

    def prune(self, **args: Any) -> Outcome:
        return self.db.prune_until_settled("publications", **args)

    def slot(self) -> Slot:
        return Slot(self.db, self.publication)

    def members(self) -> list[str]:
        query = """SELECT relname::text FROM pg_publication_rel JOIN pg_class c ON c.oid = prrelid
                   JOIN pg_publication p ON p.oid = prpubid WHERE pubname = %s ORDER BY 1"""
        return self.db.column(query, [self.publication])

    def view(self, table: str) -> Any:
        query = "SELECT * FROM prune_publications WHERE publication = %s AND table_name = 'public.' || %s"
        return self.db.row(query, [self.publication, table])

    def catalogue(self) -> list[Any]:
        """Differs after any ALTER PUBLICATION that changes a table."""
        return self.db.rows("SELECT oid, xmin::text FROM pg_publication_rel ORDER BY 1")
