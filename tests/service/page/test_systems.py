"""The page says which library each system takes, and how that was verified."""

import pytest
from playwright.sync_api import expect

from kiln.spec.report import Report, System
from tests.support.report_view import show

pytestmark = pytest.mark.slow


def test_each_system_has_its_library_and_its_verdict(visit, idle):
    systems = (
        System(os="linux", verified=True, method="native", detail="It was compared."),
        System(os="windows", verified=False, detail="It was <b>not</b> run."),
    )
    page = show(visit, idle, Report(name="ranker", systems=systems))
    expect(page.get_by_role("list", name="Systems").get_by_role("listitem")).to_have_text(
        [
            "Linux takes ranker.kernels.so, which is verified. It was compared.",
            "Windows takes ranker.kernels.dll, which is not verified. It was <b>not</b> run.",
        ]
    )


def test_the_form_asks_for_windows(visit, idle):
    page = visit(idle.http)
    page.locator("#more-options summary").click()
    page.get_by_label("Systems").select_option(label="Linux and Windows")
    expect(page.locator("#options")).to_have_value('{"os": "linux, windows"}')
