"""Opening the database, and the few things that SQLite and PostgreSQL spell differently."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Double, Engine, create_engine, event, func, make_url, select
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from kiln.spec.settings import SettingsError
from kiln.store import postgres
from kiln.store.permissions import reserve_file, restrict_file

_MIGRATION_LOCK = 0x6B696C6E  # "kiln"


class Now(FunctionElement[float]):
    """Seconds since the epoch by the database's clock."""

    type = Double(asdecimal=False)
    inherit_cache = True


@compiles(Now, "sqlite")
def _now_in_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - julianday('1970-01-01')) * 86400)"


@compiles(Now, "postgresql")
def _now_in_postgresql(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


def open_database(url: str) -> Engine:
    """Connect, and bring the schema up to date. Any number of processes may do so at once."""
    try:
        protect_sqlite(url)
        migrating = _create_engine(url, limits_waits=False)  # A migration takes as long as it takes.
        _migrate(migrating)
        migrating.dispose()
    except (ArgumentError, OperationalError) as error:
        cause = getattr(error, "orig", error)
        raise SettingsError(f"The database cannot be opened. Check KILN_DATABASE_URL. {cause}") from error
    except CommandError as error:
        raise SettingsError(f"A newer Kiln has upgraded this database. Upgrade Kiln. {error}") from error
    return _create_engine(url, limits_waits=True)


def protect_sqlite(url: str) -> None:
    """SQLite would let everyone read a new file. It gives a new journal the mode of its database."""
    parts = make_url(url)
    if parts.get_backend_name() != "sqlite" or not parts.database:
        return
    name = unquote(urlsplit(parts.database).path) if "uri" in parts.query else parts.database
    if name != ":memory:":
        path = Path(name).resolve()
        with suppress(OSError):  # SQLite meets the same error, and its caller explains it.
            reserve_file(path)
            for suffix in ("", "-journal", "-wal", "-shm"):
                restrict_file(Path(f"{path}{suffix}"))


def is_away(error: DBAPIError) -> bool:
    """Whether the same statement may well succeed later."""
    return isinstance(error, OperationalError) or error.connection_invalidated


def _create_engine(url: str, *, limits_waits: bool) -> Engine:
    backend = make_url(url).get_backend_name()
    if backend == "postgresql":
        return postgres.create_engine(url, limits_waits=limits_waits)
    if backend != "sqlite":
        raise SettingsError(
            f"KILN_DATABASE_URL must start with sqlite:// or postgresql://, not {backend}://."
        )
    # The rollback journal stays: before SQLite 3.51.3, WAL has a reported race between connections.
    engine = create_engine(url, connect_args={"timeout": 30})
    event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA foreign_keys = ON"))
    return engine


def _migrate(engine: Engine) -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with engine.begin() as connection:
        if engine.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
