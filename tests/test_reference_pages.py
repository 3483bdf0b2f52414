import re

from kiln.artifact import FORMAT_VERSION, Manifest
from kiln.compiler.commands.verify import Verification
from kiln.compiler.frontend.load import preparation, reading
from kiln.spec.comparison import Comparison
from kiln.spec.report import Report
from tests.support import options_page, report_page

ARTIFACT_PAGE = options_page.PAGE.with_name("artifact.md").read_text(encoding="utf-8")


def test_the_options_page_is_current():
    assert options_page.PAGE.read_text(encoding="utf-8") == options_page.render(), (
        "Run `python -m tests.support.options_page`."
    )


def test_the_report_page_is_current():
    assert report_page.PAGE.read_text(encoding="utf-8") == report_page.render(), (
        "Run `python -m tests.support.report_page`."
    )


def test_the_artifact_page_names_every_field():
    """Records that these share with the report are on the report's page."""
    schemas = [record.model_json_schema() for record in (Manifest, Verification, Comparison)]
    records = [*schemas, *(inner for schema in schemas for inner in schema["$defs"].values())]
    shared = Report.model_json_schema()["$defs"]
    fields = {name for record in records if record["title"] not in shared for name in record["properties"]}
    assert fields - set(re.findall(r"`(\w+)`", ARTIFACT_PAGE)) == set()


def test_the_artifact_page_has_the_current_limits():
    for figure in (
        f"The format is version {FORMAT_VERSION}.",
        f"| {reading.MAX_NODES:,} |",
        f"| {reading.MAX_FUNCTION_DEPTH} deep |",
        f"| {reading.MAX_SPARSE_ELEMENTS:,} elements |",
        f"| {reading.MAX_DATA_REUSE} times",
        f"| {preparation.MAX_TENSOR_BYTES >> 30} GiB |",
    ):
        assert figure in ARTIFACT_PAGE
