"""One SQL statement on SQLite or PostgreSQL, within limits that the database itself enforces."""

import json
import sqlite3
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from onceward.core.errors import RetryableError, ToolError, UsageError
from onceward.core.text import Json
from onceward.runtime import redaction
from onceward.runtime.settings import require

MAX_VALUE_BYTES = 10_000_000


@dataclass(frozen=True)
class Bounds:
    rows: int
    seconds: float


def _table(columns: Sequence[str], rows: Iterable[Sequence[Any]], limit: int) -> Json:
    table: Json = {"columns": list(columns), "rows": []}
    size = 0
    for row in rows:
        size += sum(len(str(value)) for value in row)
        if len(table["rows"]) == limit or size > MAX_VALUE_BYTES:
            shown = len(table["rows"])
            return {"truncated": f"Only the first {shown} rows are shown; there are more.", **table}
        table["rows"].append(row)
    return table


class SQLite:
    dialect = "SQLite"
    _READS = (
        sqlite3.SQLITE_SELECT,
        sqlite3.SQLITE_READ,
        sqlite3.SQLITE_FUNCTION,
        sqlite3.SQLITE_RECURSIVE,
    )
    _LOOKING_PRAGMAS = (
        "table_info",
        "table_xinfo",
        "table_list",
        "index_list",
        "foreign_key_list",
        "data_version",
    )

    def __init__(self, url: str) -> None:
        self._path = Path(url.removeprefix("sqlite:///")).expanduser().resolve()
        if not self._path.is_file():
            raise UsageError(f"There is no SQLite database at {self._path}.")

    def _connect(self, mode: str, bounds: Bounds) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode={mode}"
        db = sqlite3.connect(uri, uri=True, timeout=bounds.seconds / 2, isolation_level=None)
        deadline = time.monotonic() + bounds.seconds
        db.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # ATTACH and VACUUM INTO reach other files.
        db.text_factory = lambda data: data.decode(errors="replace")
        return db

    def _only_reads(self, action: int, name: str | None, *_: object) -> int:
        allowed = (
            action in self._READS
            or (action == sqlite3.SQLITE_PRAGMA and str(name).lower() in self._LOOKING_PRAGMAS)
            # Opening a virtual table asks for this. The file is read-only all the same.
            or (action == sqlite3.SQLITE_UPDATE and name == "sqlite_master")
        )
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY

    def read(self, sql: str, bounds: Bounds) -> Json:
        try:
            with closing(self._connect("ro", bounds)) as db:
                db.set_authorizer(self._only_reads)
                cursor = db.execute(sql)
                return _table(
                    [column[0] for column in cursor.description or []], cursor, bounds.rows
                )
        except (sqlite3.Error, ValueError) as error:
            raise self._explained(error, bounds) from None

    def write(self, sql: str, bounds: Bounds) -> Json:
        with closing(self._connect("rw", bounds)) as db:
            try:
                db.execute("PRAGMA foreign_keys = ON")
                db.execute("BEGIN IMMEDIATE")
                db.execute(sql).fetchall()
                db.commit()
            except (sqlite3.Error, ValueError) as error:
                raise self._explained(error, bounds) from None  # Closing rolls it back.
            return {"rows_changed": db.execute("SELECT changes()").fetchone()[0]}

    def _explained(self, error: Exception, bounds: Bounds) -> ToolError:
        hints = {
            "interrupted": f"The statement timed out after {bounds.seconds:g} s.",
            "not authorized": "Not authorized: this tool is read-only.",
        }
        return ToolError(hints.get(str(error), str(error)))

    def schema(self, bounds: Bounds) -> list[str]:
        sql = """SELECT sql FROM sqlite_master
            WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"""
        return [" ".join(row[0].split()) for row in self.read(sql, bounds)["rows"]]


class PostgreSQL:
    dialect = "PostgreSQL"
    # A read-only transaction still lets a privileged role read files or end other sessions.
    _IS_PRIVILEGED = """
        SELECT rolsuper
            OR pg_has_role('pg_read_server_files', 'MEMBER')
            OR pg_has_role('pg_write_server_files', 'MEMBER')
            OR pg_has_role('pg_execute_server_program', 'MEMBER')
        FROM pg_roles WHERE rolname = session_user"""
    # So its statements run as a role that can only read. A statement could undo SET ROLE, but
    # not from inside a SECURITY DEFINER function. Row security gives an error, not fewer rows.
    _CONFINED = """
        CREATE FUNCTION pg_temp.run(statement text, most int, OUT names text[], OUT cells text)
        RETURNS SETOF record LANGUAGE plpgsql SECURITY DEFINER SET row_security = off AS $$
        DECLARE found_row record;
        BEGIN
            FOR found_row IN EXECUTE statement LOOP
                SELECT array_agg(key), json_agg(value) INTO names, cells
                FROM json_each(row_to_json(found_row));
                RETURN NEXT;
                most := most - 1;
                EXIT WHEN most = 0;
            END LOOP;
        END $$;
        ALTER FUNCTION pg_temp.run OWNER TO pg_read_all_data"""
    _SCHEMA = """
        SELECT format('%I.%I(%s)', table_schema, table_name,
            string_agg(format('%I %s', column_name, data_type), ', ' ORDER BY ordinal_position))
        FROM information_schema.columns
        WHERE table_schema NOT IN ('pg_catalog', 'information_schema')
        GROUP BY table_schema, table_name ORDER BY 1"""

    def __init__(self, url: str) -> None:
        self._psycopg, self._url = require("psycopg", "postgres", "PostgreSQL"), url

    def _connect(self, bounds: Bounds) -> Any:
        try:
            db = self._psycopg.connect(self._url, connect_timeout=5)
            milliseconds = str(int(bounds.seconds * 1000))
            db.execute("SELECT set_config('statement_timeout', %s, true)", [milliseconds])
        except self._psycopg.Error as error:
            raise RetryableError(redaction.describe(error)) from None
        return db

    def read(self, sql: str, bounds: Bounds) -> Json:
        # Never committed. Streaming uses the extended protocol, which takes one statement only.
        with closing(self._connect(bounds)) as db:
            try:
                if confined := db.execute(self._IS_PRIVILEGED).fetchone()[0]:
                    db.execute(self._CONFINED)
                db.execute("SET TRANSACTION READ ONLY")
                if confined:
                    found = db.execute("SELECT * FROM pg_temp.run(%s, %s)", [sql, bounds.rows + 1])
                    rows = found.fetchall()
                    values = (json.loads(row[1], parse_float=Decimal) for row in rows)
                    return _table(rows[0][0] if rows else [], values, bounds.rows)
                cursor = db.cursor()
                for name in (
                    "interval",
                    "date",
                    "timestamp",
                    "timestamptz",
                ):  # Python lacks some values.
                    cursor.adapters.register_loader(name, self._psycopg.types.string.TextLoader)
                with closing(cursor.stream(sql)) as stream:
                    table = _table([], stream, bounds.rows)
                    table["columns"] = [column.name for column in cursor.description or []]
                return table
            except self._psycopg.Error as error:
                raise ToolError(error.diag.message_primary or str(error)) from None

    def write(self, sql: str, bounds: Bounds) -> Json:
        with closing(self._connect(bounds)) as db:
            try:
                changed = db.execute(sql, prepare=True).rowcount  # Prepared: one statement only.
            except self._psycopg.Error as error:
                raise ToolError(redaction.redact(str(error))) from None
            try:
                db.commit()
            except self._psycopg.IntegrityError as error:  # After any other error it is unknown.
                raise ToolError(str(error)) from None
            return {"rows_changed": max(changed, 0)}

    def schema(self, bounds: Bounds) -> list[str]:
        return [row[0] for row in self.read(self._SCHEMA, bounds)["rows"]]


def open_database(url: str) -> SQLite | PostgreSQL:
    if url.startswith(("postgres://", "postgresql://")):
        return PostgreSQL(url)
    if "://" in url and not url.startswith("sqlite:///"):
        raise UsageError("A database URL must start with sqlite:/// or postgresql://.")
    return SQLite(url)
