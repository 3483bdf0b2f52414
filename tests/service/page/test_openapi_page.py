"""Swagger UI at /docs, which must work with no other host."""

import pytest
from playwright.sync_api import expect

from kiln.spec.options import Options
from kiln.store.files import Role
from tests.support.service import save_model

pytestmark = pytest.mark.slow


def test_it_uploads_a_model_with_and_without_the_other_parts(visit, idle, tmp_path):
    model = save_model(tmp_path, "weights.bin")
    page = visit(idle.http, "/docs")
    page.get_by_text("Submit Job").click()

    def part(name):
        return page.locator(f"[data-property-name={name}]")

    def execute():
        with page.expect_response("**/compile") as answer:
            page.locator("button.execute").click()
        expect(page.locator(".live-responses-table .response .response-col_status")).to_have_text("202")
        job = answer.value.json()
        return job["model_id"], {
            file.name: file.blob.size for file in idle.store.jobs.files(job["id"], *Role)
        }

    sizes = {path.name: path.stat().st_size for path in (model, tmp_path / "weights.bin")}
    part("model").locator("input[type=file]").set_input_files(model)
    assert execute() == (None, {model.name: sizes[model.name]})
    part("data").get_by_text("Add").click()
    part("data").locator("input[type=file]").set_input_files(tmp_path / "weights.bin")
    part("options").locator("textarea").fill('{"model_id": "by Swagger UI"}')
    assert execute() == ("by Swagger UI", sizes)

    options = page.locator("section.models article", has_text="Options")
    options.get_by_text("Expand all").click()
    expect(options.first).to_contain_text(Options.model_fields["min_ops"].description)
