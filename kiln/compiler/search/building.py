"""Build partitions into a folder, in a disposable process."""

import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from kiln.artifact import DATA_FILE, LIBRARY_FILES, named
from kiln.base.disk import write_problem
from kiln.base.errors import CompileError, DiskError, InvalidOptionsError, did_you_mean, quote
from kiln.compiler.check import Edges
from kiln.compiler.frontend import lower
from kiln.compiler.frontend.graph.model import Graph, Node
from kiln.compiler.frontend.listings import DEBUG_FOLDER, write_listings
from kiln.compiler.frontend.load import PASSES as GRAPH_PASSES
from kiln.compiler.frontend.partition import (
    Group,
    Partitioning,
    calls_alone,
    contract,
    guard_for,
    with_timeout_and_shape_log,
    write_model,
)
from kiln.compiler.ir.program import Program
from kiln.compiler.measure.stopwatch import Stopwatch
from kiln.compiler.support import cache, nvcc
from kiln.compiler.support.disposable import Failure, attempt, in_background
from kiln.spec.options import Options
from kiln.target import Target, best_last, can_run

if TYPE_CHECKING:
    from kiln.compiler.fusion.tuning import Variant
    from kiln.compiler.link import BuildSettings, KernelInfo, Library

# A build has hung once it takes this long, plus so much for each node and each byte of weights.
BUILD_SECONDS = 180.0
SECONDS_PER_NODE = 1.0
SECONDS_PER_BYTE = 1e-7

TENSOR_CORES, WGMMA = "tensor_cores", "wgmma"  # the passes

_Product = TypeVar("_Product")


def weight_bytes(nodes: Iterable[Node]) -> int:
    values = {value for node in nodes for value in node.inputs if value}
    return sum(value.constant.nbytes for value in values if value.constant is not None)


@dataclass(frozen=True)
class Built:
    """A model and its library on disk, with each partition's edges and kernels."""

    directory: Path
    edges: tuple[Edges, ...]
    kernels: tuple[tuple["KernelInfo", ...], ...]
    size_bytes: int
    domain: str


@dataclass(frozen=True)
class ArtifactBuilder:
    graph: Graph
    options: Options
    target: Target  # the one that is timed, tuned and reported on
    threads: int
    scratch: Path
    stopwatch: Stopwatch
    variants: Mapping[str, "Variant"] = field(default_factory=dict)
    narrow: Mapping[Node, str] = field(default_factory=dict)  # the type of each node in a lower precision
    # By pass: a partition with any of these nodes is built without it.
    without: Mapping[str, frozenset[Node]] = field(default_factory=dict)
    other_levels: tuple[Target, ...] = ()  # more targets for the same library
    deadline: float = math.inf  # on the monotonic clock
    started: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        if self.target.device.needs_nvcc:
            nvcc.find_nvcc()  # Without it, no node is to blame.
        # TVM takes seconds to import: once here, before the forks, and not at all to explain or verify.
        from kiln.compiler import link

        passes = {*link.PASSES, *GRAPH_PASSES}
        for name in self.options.disable_passes:
            if name not in passes:
                raise InvalidOptionsError(
                    f"disable_passes names {quote(name)}, which is not a pass.{did_you_mean(name, passes)} "
                    f"Choose from {', '.join(sorted(passes))}."
                )

    @property
    def runs_here(self) -> bool:
        return can_run(self.target, nvcc.toolkit() if self.target.device.needs_nvcc else None)

    @property
    def targets(self) -> list[Target]:
        return best_last([self.target, *self.other_levels])

    def lost_passes(self, group: Group) -> set[str]:
        return {name for name, nodes in self.without.items() if not nodes.isdisjoint(group.nodes)}

    def may_use(self, name: str, group: Group) -> bool:
        """For TENSOR_CORES, or WGMMA, which needs them."""
        is_allowed = {name, TENSOR_CORES}.isdisjoint({*self.options.disable_passes, *self.lost_passes(group)})
        has_it = name != WGMMA or any(level.has_wgmma for level in self.target.levels)
        return self.target.device.has_tensor_cores and has_it and is_allowed

    def programs(self, groups: Sequence[Group]) -> list[Program]:
        return [lower.lower_partition(self.graph, each.nodes, each.outputs, self.narrow) for each in groups]

    def artifact(self, plan: Partitioning) -> Built | Failure:
        with self.stopwatch.sharing(), self.building(plan.groups, plan) as built:
            return built()

    def alone(self, groups: Sequence[Group]) -> Built | Failure:
        """These groups without the rest of the model."""
        with self.stopwatch.sharing(), self.building(groups) as built:
            return built()

    def require_toolchain(self) -> None:
        """Fail the job if even an empty library does not build, as no node is to blame for that."""
        if isinstance(failure := self.alone(()), Failure):
            raise CompileError(
                f"The toolchain cannot build a library for {self.target}: {failure.message}. "
                "Check the installation, the free disk space and KILN_CACHE_DIR."
            )

    def settings(self, debug_dir: Path | None = None) -> "BuildSettings":
        from kiln.compiler import link

        return link.BuildSettings(
            target=self.target,
            threads=self.threads,
            usual=self.graph.usual,
            disabled_passes=frozenset(self.options.disable_passes).difference(GRAPH_PASSES),
            debug_dir=debug_dir,
            variants=self.variants,
            other_levels=self.other_levels,
            started=self.started,
        )

    @contextmanager
    def building(
        self, groups: Sequence[Group], whole: Partitioning | None = None
    ) -> Iterator[Callable[[], Built | Failure]]:
        """Builds while the block runs, for which the caller holds the stopwatch's shared lock."""
        directory = Path(tempfile.mkdtemp(dir=self.scratch))
        debug_dir = directory / DEBUG_FOLDER if whole and self.options.debug else None
        nodes = [node for group in groups for node in group.all_nodes]
        seconds = BUILD_SECONDS + SECONDS_PER_NODE * len(nodes) + SECONDS_PER_BYTE * weight_bytes(nodes)

        def build() -> Built:
            programs = self.programs(groups)
            if whole and debug_dir:
                debug_dir.mkdir()
                write_listings(self.graph, whole, programs, debug_dir)
            library = self._library(groups, programs, whole, self.settings(debug_dir), directory)
            calls = [library.node(op, group.outputs) for op, group in zip(library.ops, groups, strict=True)]
            if whole:
                calls, guard_node = with_timeout_and_shape_log(self.graph, calls, library.guard, self.options)
                contents = contract(self.graph, whole, calls, guard_node)
            else:
                contents = calls_alone(self.graph, calls)
            write_model(self.graph, contents, directory, named(DATA_FILE, self.options.name))
            return Built(
                directory,
                tuple(
                    Edges(tuple(program.inputs), tuple(program.outputs), group.body)
                    for program, group in zip(programs, groups, strict=True)
                ),
                tuple(op.kernels for op in library.ops),
                sum(file.stat().st_size for file in directory.iterdir() if file.is_file()),
                library.domain,
            )

        with in_background(build, max(min(seconds, self.deadline - time.monotonic()), 0.0)) as result:
            yield lambda: self._unless_disk_is_full(result())

    def add_library(self, plan: Partitioning, built: Built, os: str, directory: Path) -> None:
        """Writes the library that serves the model of `built` on another system."""

        def build() -> str:
            settings = replace(self.settings(), os=os)
            return self._library(plan.groups, self.programs(plan.groups), plan, settings, directory).domain

        # Only the job's own limit applies, as zig's first link for a system builds its C library.
        with self.stopwatch.sharing():
            domain = self._unless_disk_is_full(attempt(build, self.options.timeout_seconds))
        if domain != built.domain:  # It is a hash of the plans, with their kernels and weights' offsets.
            why = domain.message if isinstance(domain, Failure) else "its plans differ from the checked ones"
            raise CompileError(
                f"{LIBRARY_FILES[os]} could not be built: {why}. Remove {os} from the option os."
            )

    def _library(
        self,
        groups: Sequence[Group],
        programs: Sequence[Program],
        whole: Partitioning | None,
        settings: "BuildSettings",
        directory: Path,
    ) -> "Library":
        from kiln.compiler import link

        guard = guard_for(self.graph, whole, programs, self.options) if whole else None
        settings = replace(settings, also_disabled=dict(enumerate(map(self.lost_passes, groups))))
        return link.build_library(programs, settings, directory / LIBRARY_FILES[settings.os], guard)

    def _unless_disk_is_full(self, built: _Product | Failure) -> _Product | Failure:
        """No node is to blame for that."""
        if isinstance(built, Failure):
            cache.require_space()
            if problem := write_problem(self.scratch):
                raise DiskError(f"Cannot write to disk ({problem}). Free some space and try again.")
        return built
