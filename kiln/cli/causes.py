"""Group the nodes on ONNX Runtime by root cause, the costliest first."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from kiln.spec.report import FallbackNode

_PARTICULARS = re.compile(r"""'[^']*'|"[^"]*"|\d+\.\d+x""")  # a tensor's name, or a partition's speed


@dataclass
class Cause:
    roots: list[FallbackNode] = field(default_factory=list)  # with one reason, but for its particulars
    stranded: list[FallbackNode] = field(default_factory=list)  # on ONNX Runtime because those are

    @property
    def reasons(self) -> dict[str, list[FallbackNode]]:
        """The roots by their own words, the costliest first."""
        found: dict[str, list[FallbackNode]] = {}
        for node in sorted(self.roots, key=lambda node: (-(node.milliseconds or 0), -(node.share or 0))):
            found.setdefault(node.reason, []).append(node)
        return found

    @property
    def milliseconds(self) -> float:
        return sum(node.milliseconds or 0 for node in (*self.roots, *self.stranded))

    @property
    def share(self) -> float:
        return sum(node.share or 0 for node in (*self.roots, *self.stranded))


def by_cause(nodes: Sequence[FallbackNode]) -> list[Cause]:
    named = {node.name: node for node in nodes}
    causes: dict[tuple[str, str, str | None], Cause] = {}
    for node in nodes:
        root = named.get(node.cause or "", node)
        key = (root.code, _PARTICULARS.sub("", root.reason), root.remedy)
        cause = causes.setdefault(key, Cause())
        (cause.roots if root is node else cause.stranded).append(node)
    return sorted(causes.values(), key=lambda c: (-c.milliseconds, -c.share, -len(c.roots) - len(c.stranded)))
