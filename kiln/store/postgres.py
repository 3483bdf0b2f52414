"""Connections to PostgreSQL that give up on a server which has frozen, vanished or become a standby."""

import time
from collections.abc import Generator
from typing import Any

import sqlalchemy
from sqlalchemy import Engine, ExceptionContext, event

_POOL_SIZE = 10
_IDLE_TRANSACTION_SECONDS = 10
_ANSWER_SECONDS, _CONNECT_SECONDS = 5, 3
# After a timeout, new connections fail at once for this long. Or else queued requests would each wait in
# turn.
_SHUNNED_SECONDS = 1.0
# A write to a standby after a failover, and a transaction that the server ended for idling.
_ENDS_CONNECTION = ("25006", "25P03")


def create_engine(url: str, *, limits_waits: bool) -> Engine:
    # A server whose host has gone sends no reset. These notice that within about 15 s.
    liveness = {"keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 15_000}
    # No overflow: under load it would open and close a connection for each query.
    engine = sqlalchemy.create_engine(
        url,
        pool_pre_ping=True,
        pool_size=_POOL_SIZE,
        max_overflow=0,
        pool_timeout=_ANSWER_SECONDS + 1,
        connect_args={"connect_timeout": _CONNECT_SECONDS, **liveness},
    )

    @event.listens_for(engine, "connect")
    def limit_idle_transactions(connection: Any, _: object) -> None:
        # A process frozen in mid-transaction would otherwise hold its job's row against the sweeper.
        connection.execute(f"SET idle_in_transaction_session_timeout = '{_IDLE_TRANSACTION_SECONDS}s'")
        connection.commit()

    @event.listens_for(engine, "handle_error")
    def reconnect(context: ExceptionContext) -> None:
        if getattr(context.original_exception, "sqlstate", None) in _ENDS_CONNECTION:
            context.is_disconnect = True

    if limits_waits:
        _limit_waits(engine)
    return engine


def _limit_waits(engine: Engine) -> None:
    """A frozen server's kernel still answers TCP, and the server's own timeouts froze with it."""
    import psycopg

    shunned_until = 0.0

    def timed_out() -> psycopg.OperationalError:
        nonlocal shunned_until
        shunned_until = time.monotonic() + _SHUNNED_SECONDS
        return psycopg.OperationalError("the server does not answer")

    class Connection(psycopg.Connection[Any]):
        def wait(self, gen: Any, *arguments: Any, **named: Any) -> Any:
            try:
                return super().wait(_until(time.monotonic() + _ANSWER_SECONDS, gen), *arguments, **named)
            except TimeoutError:
                self.pgconn.finish()
                raise timed_out() from None

    @event.listens_for(engine, "do_connect")
    def connect(_: object, __: object, arguments: Any, named: Any) -> Connection:
        if time.monotonic() < shunned_until:
            raise psycopg.OperationalError("the server did not answer a moment ago")
        try:
            return Connection.connect(*arguments, **named)
        except psycopg.errors.ConnectionTimeout:
            raise timed_out() from None


def _until(deadline: float, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """psycopg resumes a waiting generator several times a second, with nothing if the socket is not ready."""
    try:
        wanted = next(steps)
        while (ready := (yield wanted)) or time.monotonic() < deadline:
            wanted = steps.send(ready)
    except StopIteration as end:
        return end.value
    raise TimeoutError
