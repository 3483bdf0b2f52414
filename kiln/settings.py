"""The service's settings, each read from the environment variable `KILN_<NAME>`."""

import os
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from kiln.errors import KilnError


class SettingsError(KilnError):
    """A setting has a bad value, or names something that cannot be reached."""

    code = "invalid_settings"


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Settings(BaseSettings):
    """docs/deployment.md describes each field."""

    model_config = SettingsConfigDict(
        env_prefix="KILN_", env_ignore_empty=True, str_strip_whitespace=True, frozen=True
    )

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    data_dir: Path = Path("kiln-data")
    database_url: str | None = None
    broker_url: str | None = None
    storage_url: str | None = None
    lease_seconds: PositiveFloat = 15
    sweep_seconds: PositiveFloat = 2
    retention_hours: PositiveFloat = 7 * 24
    max_upload_bytes: PositiveInt = 32 * 2**30
    upload_stall_seconds: PositiveFloat = 60
    max_memory_bytes: PositiveInt = Field(default_factory=_physical_memory)

    @field_validator("data_dir")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @field_validator("storage_url")
    @classmethod
    def _a_folder(cls, url: str | None) -> str | None:
        if url and "://" in url and not url.startswith("file:///"):
            raise ValueError("it must be a folder, such as /srv/kiln or file:///srv/kiln")
        return url

    @field_validator("broker_url")
    @classmethod
    def _a_known_broker(cls, url: str | None) -> str | None:
        if url and not url.startswith(("redis://", "rediss://", "sqlite:///")):
            raise ValueError("it must start with redis://, rediss:// or sqlite:///")
        return url

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Read the environment. A flag that is not None wins over it."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            # The values stay out of the message: a URL may hold a password.
            faults = (
                f"KILN_{str(fault['loc'][0]).upper()}: {fault['msg'].removeprefix('Value error, ')}."
                for fault in error.errors()
            )
            raise SettingsError(" ".join(faults)) from None

    @property
    def database(self) -> str:
        return self.database_url or f"sqlite:///{self.data_dir / 'jobs.db'}"

    @property
    def broker(self) -> str:
        return self.broker_url or f"sqlite:///{self.data_dir / 'queue.db'}"

    @property
    def storage(self) -> Path:
        if self.storage_url is None:
            return self.data_dir / "blobs"
        is_url = self.storage_url.startswith("file://")
        return Path(unquote(urlsplit(self.storage_url).path) if is_url else self.storage_url).expanduser()
