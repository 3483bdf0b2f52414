"""Showing a report on the web page, as that of a job."""

from tests.support.stand_in import accepted, succeed

PHONE = {"width": 390, "height": 800}


def show(visit, idle, report, **fields):
    job = succeed(idle.store, accepted(idle.http, options='{"cache": false}', **fields), report=report)
    return visit(idle.http, f"/#/jobs/{job['id']}")


def assert_readable(page):
    """No box is tiny or overlaps another, text stays in its box, and the page does not scroll sideways."""
    boxes = page.locator(".box").evaluate_all(
        "boxes => boxes.map(box => [box, box.querySelector('rect')].map(e => e.getBoundingClientRect()))"
    )
    for index, (whole, box) in enumerate(boxes):
        assert 100 < whole["width"] < box["width"] + 1
        assert all(box["top"] > other["bottom"] or box["left"] > other["right"] for _, other in boxes[:index])
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
