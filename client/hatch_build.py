"""Gives the build the client's part of the package `kiln`. A link would not survive a checkout on Windows."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ClientSources(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        is_source_distribution = (root / "PKG-INFO").is_file()
        package = (root if is_source_distribution else root.parent) / "kiln"
        for path in sorted([*package.rglob("*.py"), *package.glob("py.typed")]):
            name = path.relative_to(package)
            if not any(map(name.is_relative_to, self.config["left-out"])):
                build_data["force_include"][str(path)] = f"kiln/{name.as_posix()}"
