"""`kiln serve`, its two halves, and `kiln adopt`."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from kiln.spec.settings import Settings

Host = Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")]
Port = Annotated[
    int | None, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.", show_default="8000")
]
DataDir = Annotated[
    Path | None,
    typer.Option(file_okay=False, help="Where jobs and files are kept.", show_default="kiln-data"),
]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask before giving up another database's blobs.")]


def serve(host: Host = None, port: Port = None, data_dir: DataDir = None) -> None:
    """Run the HTTP API and one worker. No other server is needed."""
    from kiln.store import Store
    from kiln_service.server import listen, run_api
    from kiln_worker.embedded import embedded_worker

    settings = _start(host=host, port=port, data_dir=data_dir)
    with listen(settings) as listener:
        store = Store.open(settings)
        with embedded_worker(store, settings):
            run_api(store, settings, listener)


def api(host: Host = None, port: Port = None, data_dir: DataDir = None) -> None:
    """Run the HTTP API alone, on KILN_BROKER_URL, KILN_DATABASE_URL and KILN_STORAGE_URL."""
    from kiln.store import Store
    from kiln_service.server import listen, run_api

    settings = _start(host=host, port=port, data_dir=data_dir)
    with listen(settings) as listener:
        run_api(Store.open(settings), settings, listener)


def worker(data_dir: DataDir = None) -> None:
    """Run one worker alone, on KILN_BROKER_URL, KILN_DATABASE_URL and KILN_STORAGE_URL."""
    from kiln_worker.app import run_worker

    run_worker(_start(data_dir=data_dir))


def adopt(data_dir: DataDir = None, yes: Yes = False) -> None:
    """Give the blob store of KILN_STORAGE_URL to the database of KILN_DATABASE_URL, whoever had it."""
    from kiln.base.logs import log_to_stderr
    from kiln.spec.settings import Settings
    from kiln.store import Store

    settings = Settings.load(data_dir=data_dir)
    log_to_stderr(settings.log_format)
    store = Store.connect(settings)
    census = store.ownership.census()
    typer.echo(
        f"The database {store.ownership.database} names {census.named} blobs in {store.blobs.place}, "
        f"and {census.missing} that are missing."
    )
    if census.unnamed and not yes:
        hours = store.ownership.sparing_seconds / 3600
        typer.confirm(f"The other {census.unnamed} would be removed in {hours:g} hours. Go on?", abort=True)
    store.ownership.adopt(census)


def _start(**flags: object) -> "Settings":
    from kiln.base.logs import log_to_stderr
    from kiln.spec.settings import Settings

    settings = Settings.load(**flags)
    log_to_stderr(settings.log_format)
    # uvicorn raises the signal again once it has stopped. The default action would skip our clean-up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    return settings
