"""All that tests share. The commonest helpers can be imported from here."""

from tests.support.compiling import (
    Artifact,
    EverySite,
    assert_compiles,
    assert_equal_values,
    assert_pipeline_compiles,
    build,
    compile_artifact,
    fixed_timer,
    model,
)

__all__ = [
    "Artifact",
    "EverySite",
    "assert_compiles",
    "assert_equal_values",
    "assert_pipeline_compiles",
    "build",
    "compile_artifact",
    "fixed_timer",
    "model",
]
