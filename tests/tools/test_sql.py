import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from onceward import ToolError
from onceward.core.errors import UsageError
from onceward.runtime.devserver import free_port
from onceward.tools import sql_execute, sql_query

TABLE = """DROP TABLE IF EXISTS items; CREATE TABLE items (id integer PRIMARY KEY, name text);
INSERT INTO items VALUES (1, 'a%'), (2, 'b'), (3, 'c');"""
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


@pytest.fixture(scope="session")
def postgres():
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
    if not initdb:
        pytest.skip("PostgreSQL is not installed")
    user, port = "postgres" if os.geteuid() == 0 else None, free_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:  # PostgreSQL refuses to run as root.
            shutil.chown(folder, user)

        def run(name, *arguments):
            command = [Path(initdb).with_name(name), "-D", f"{folder}/db", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "admin", "-A", "trust", "--no-sync", "-E", "UTF8")
        run("pg_ctl", "-o", f"-h 127.0.0.1 -p {port} -k {folder}", "-l", f"{folder}/log", "start")
        try:
            with psycopg.connect(f"postgresql://admin@127.0.0.1:{port}/postgres") as db:
                db.execute("CREATE ROLE app LOGIN IN ROLE pg_read_all_data, pg_write_all_data")
            yield f"postgresql://{{}}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture(params=["sqlite", "admin", "app"])
def url(request, tmp_path):
    if request.param == "sqlite":
        with closing(sqlite3.connect(tmp_path / "a #1?.db")) as db:
            db.executescript(TABLE)
        return f"sqlite:///{tmp_path}/a #1?.db"
    server = request.getfixturevalue("postgres")
    with psycopg.connect(server.format("admin")) as db:
        db.execute(TABLE)
    return server.format(request.param)


def test_reads_with_a_reported_row_cap_and_a_timeout(url):
    query = sql_query(url, max_rows=2, seconds=1)
    assert "items" in query.description and "name text" in query.description
    found = query("SELECT id, name FROM items WHERE name LIKE 'a%';")
    assert found["columns"] == ["id", "name"] and [list(row) for row in found["rows"]] == [
        [1, "a%"]
    ]
    capped = query(ENDLESS + "SELECT i FROM n")
    assert len(capped["rows"]) == 2 and "first 2 rows" in capped["truncated"]
    with pytest.raises(ToolError, match=r"timed out|timeout"):
        query(ENDLESS + "SELECT count(*) FROM n")


def test_nothing_changes_or_leaves_the_database(url, tmp_path):
    query, outside = sql_query(url), tmp_path / "outside"
    for sql in [
        "DELETE FROM items",
        "DROP TABLE items",
        "SELECT 1; DELETE FROM items",
        "COMMIT; DELETE FROM items",
        "WITH gone AS (DELETE FROM items RETURNING *) SELECT * FROM gone",
        "SELECT set_config('transaction_read_only', 'off', true), nothing()",
        "PRAGMA journal_mode = WAL",
        f"ATTACH '{outside}' AS other",
        f"VACUUM INTO '{outside}'",
        f"COPY items TO '{outside}'",
        "SELECT pg_read_file('PG_VERSION')",
        "SELECT set_config('role', 'none', true), "
        "query_to_xml('SELECT pg_read_file(''PG_VERSION'')', true, true, '')",
    ]:
        with pytest.raises(ToolError):
            query(sql)
    assert len(query("SELECT * FROM items")["rows"]) == 3 and not outside.exists()


def test_writes_are_a_separate_gated_tool(url):
    execute = sql_execute(url)
    assert (execute.effect, execute.approval) == ("once", True)
    assert execute("DELETE FROM items WHERE id > 1") == {"rows_changed": 2}
    for sql in ["DELETE FROM items; SELECT 1", "INSERT INTO items VALUES (5, 'e'), (1, 'a')"]:
        with pytest.raises(ToolError):
            execute(sql)
    assert len(sql_query(url)("SELECT * FROM items")["rows"]) == 1


def test_postgres_values_and_rows_are_not_quietly_changed(postgres):
    with psycopg.connect(postgres.format("admin")) as db:
        db.execute(
            "CREATE TABLE guarded AS SELECT 1; ALTER TABLE guarded ENABLE ROW LEVEL SECURITY"
        )
    with pytest.raises(ToolError, match="row-level security"):
        sql_query(postgres.format("admin"))("SELECT count(*) FROM guarded")
    for role in ("admin", "app"):
        [row] = sql_query(postgres.format(role))("SELECT interval '1 month', 'infinity'::date")[
            "rows"
        ]
        assert list(row) == ["1 mon", "infinity"]


def test_a_missing_database_is_named_without_its_password():
    with pytest.raises(UsageError, match="no SQLite database"):
        sql_query("sqlite:///absent.db")
    with pytest.raises(UsageError, match="cannot be read") as caught:
        sql_query(f"postgresql://app:hunter2@127.0.0.1:{free_port()}/db")
    assert "hunter2" not in str(caught.value)
