"""The service's settings, each read from the environment variable `KILN_<NAME>`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from kiln.base.errors import KilnError


class SettingsError(KilnError):
    """A setting has a bad value, or names something that cannot be reached."""

    code = "invalid_settings"


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _split(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


_CERTIFICATE_CHECKS = {"required", "optional", "none", "CERT_REQUIRED", "CERT_OPTIONAL", "CERT_NONE"}
_Names = Annotated[frozenset[str], NoDecode, BeforeValidator(_split)]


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
    max_queued_jobs: PositiveInt = 10_000
    shutdown_seconds: PositiveInt = 8
    api_keys: Annotated[Mapping[str, str], NoDecode] = Field(default_factory=dict, repr=False)  # Key: owner.
    admins: _Names = frozenset()
    allow_anonymous: bool = False
    allowed_hosts: _Names = frozenset()
    log_format: Literal["auto", "json", "text"] = "auto"
    max_memory_bytes: PositiveInt = Field(default_factory=_physical_memory)

    @field_validator("api_keys", mode="before")
    @classmethod
    def _owners_by_key(cls, text: object) -> object:
        if not isinstance(text, str):
            return text
        owners: dict[str, str] = {}
        for entry in filter(str.strip, re.split("[,\n]", text)):
            if not (pair := re.fullmatch(r"\s*([\w.@+-]+)\s*:\s*([!-~]+)\s*", entry)):
                raise ValueError("it must be owner:key,owner:key, with ASCII keys that have no spaces")
            if owners.setdefault(pair[2], pair[1]) != pair[1]:
                raise ValueError("two owners have the same key")
        if not owners:
            raise ValueError("it is set, but holds no owner:key")
        return owners

    @field_validator("admins")
    @classmethod
    def _known_owners(cls, admins: frozenset[str], info: ValidationInfo) -> frozenset[str]:
        if (keys := info.data.get("api_keys")) and (unknown := admins - set(keys.values())):
            raise ValueError(f"{len(unknown)} of its names are not owners in KILN_API_KEYS")
        return admins

    @field_validator("data_dir")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()

    @field_validator("storage_url")
    @classmethod
    def _a_folder_or_bucket(cls, url: str | None) -> str | None:
        if url and "://" in url and not url.startswith(("file:///", "s3://")):
            raise ValueError("it must be a folder, as a path or a file:/// URL, or s3://BUCKET/PREFIX")
        return url

    @field_validator("broker_url")
    @classmethod
    def _a_known_broker(cls, url: str | None) -> str | None:
        if url and not url.startswith(("redis://", "rediss://", "sqlite:///")):
            raise ValueError("it must start with redis://, rediss:// or sqlite:///")
        # kombu takes a word that it does not know for "none".
        if not {*parse_qs(urlsplit(url or "").query).get("ssl_cert_reqs", ())} <= _CERTIFICATE_CHECKS:
            raise ValueError("its ssl_cert_reqs must be required, optional or none")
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
