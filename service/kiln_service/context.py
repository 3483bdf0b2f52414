"""What routes are handed."""

from typing import Annotated, cast

from fastapi import Depends, Request

from kiln.settings import Settings
from kiln.store import Store


async def _store(request: Request) -> Store:
    return cast(Store, request.app.state.store)


async def _settings(request: Request) -> Settings:
    return cast(Settings, request.app.state.settings)


CurrentStore = Annotated[Store, Depends(_store)]
CurrentSettings = Annotated[Settings, Depends(_settings)]
