"""The page says what was measured, and of what, for the reports of real compiles."""

import re

import pytest
from playwright.sync_api import expect

from kiln.spec.report import Check, FallbackNode, Node, Repair, Report, Throughput
from tests.support.report_view import PHONE, assert_readable, show
from tests.support.telling_reports import with_candidates

# A compile forks, so all of them come before the browser starts.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("branched", "looped", "quantised", "chaotic", "near_zero"),
]


def place_of(page, words):
    return page.locator(".box", has_text=words).first.locator("rect").bounding_box()


def test_a_quantised_models_checks_and_candidates(visit, idle, quantised):
    report = with_candidates(quantised.report)
    page = show(visit, idle, report)
    checks = page.get_by_label("Checks")
    expect(checks.get_by_role("heading", level=3)).to_contain_text(["the original", "the quantised model"])
    shown = checks.locator("table").first.locator("td.number").all_inner_texts()
    assert max(float(text.split()[-1]) for text in shown) == pytest.approx(report.summary.max_error, rel=0.05)
    expect(page.get_by_label("Selected box")).to_contain_text("Error against the quantised model")
    ranks = f"Rank correlation{report.summary.rank_correlation:.4f}"
    expect(page.get_by_label("Precision", exact=True).last).to_contain_text(ranks)
    expect(page.get_by_label("Candidates").get_by_role("listitem")).to_have_text(
        [
            re.compile(r"^fp32.*1\.01. 0\.96. to 1\.05., within noise.*4\.2 MB.*int8 is faster"),
            re.compile(rf"^int8. Chosen.*1\.1 MB.*Lowest cosine.*{ranks}"),
            re.compile(r"^int4accuracy.*0\.9100It <b>ranks</b> badly"),
        ]
    )
    page.set_viewport_size(PHONE)
    page.wait_for_function("() => document.querySelector('.graph svg').clientWidth < 390")
    assert_readable(page)


def test_the_tile_holds_an_error_against_what_was_allowed(visit, idle, near_zero, chaotic):
    tiles = show(visit, idle, near_zero.report).get_by_label("Summary")
    expect(tiles).to_contain_text(re.compile(r"Passed\d\.\de-[78] where 1\.0e-5 is allowedChecked"))
    tiles = show(visit, idle, chaotic.report).get_by_label("Summary")
    off = f"{chaotic.report.summary.max_error:.1f}e"
    expect(tiles).to_contain_text(re.compile(f"Unprovedthe whole model is off by {off}.*Partitions only"))


def test_branches_are_named_and_lie_side_by_side(visit, idle, branched):
    page = show(visit, idle, branched.report)
    for card in ("Latency", "Checks"):
        for body in ("then_branch", "else_branch"):
            expect(page.get_by_label(card)).to_contain_text(f"in choice/{body}")
    expect(page.get_by_label("Slowest kernels")).not_to_contain_text("If")
    expect(page.get_by_label("Left on ONNX Runtime").locator(".names li")).to_have_text(
        ["choice/else_branch/Cos_1", "#1 choice"]
    )
    then, otherwise, cos, owner = (
        place_of(page, each) for each in ("then_branch", "else_branch", "Cos", ": If")
    )
    assert pytest.approx(then["y"], abs=2) == otherwise["y"] < cos["y"] < owner["y"]
    assert then["x"] + then["width"] < otherwise["x"] == pytest.approx(cos["x"], abs=2)
    expect(page.locator(".edge")).to_have_count(8)
    assert_readable(page)


def test_a_kernel_in_a_loop_counts_for_every_trip(visit, idle, looped):
    page = show(visit, idle, looped.report)
    products = page.get_by_label("Slowest kernels").get_by_role("row").filter(has_text="MatMul")
    expect(products.first).to_be_visible()
    assert sum(map(int, products.locator("td:nth-child(2)").all_inner_texts())) == 51
    expect(page.get_by_label("Selected box")).to_contain_text(re.compile(r"Runs50 times.*Arithmetic9\d"))
    expect(page.locator(".edge")).to_have_count(7)


def test_each_reason_is_shown_with_its_own_nodes_and_so_are_repairs_and_tokens(visit, idle):
    reasons = {name: f"The size of '{name}_out' is only known once it has run." for name in ("a", "b")}
    rates = {"original_tokens_per_second": 41.26, "compiled_tokens_per_second": 1234.4}
    report = Report(
        fallback_nodes=[
            FallbackNode(name=name, op_type="NonZero", reason=why) for name, why in reasons.items()
        ],
        repairs=[Repair(nodes=[Node(name="c", op_type="Erf")], code="wrong_values", reason="It differs.")],
        throughput=[Throughput(phase="decode", tokens=1, length=129, speedup=29.9, **rates)],
    )
    page = show(visit, idle, report)
    expect(page.locator(".own > li")).to_contain_text([why + name for name, why in reasons.items()])
    expect(page.get_by_label("Repairs")).to_contain_text("It differs.Given back to ONNX Runtime.c")
    expect(page.get_by_label("Tokens a second")).to_contain_text(re.compile("Decode.*Before41.3After1,234"))


def test_on_a_phone_a_skipped_check_leaves_room_and_no_kernels_name_is_cut(visit, idle, quantised):
    skipped = Check(label="smallest", against="original", skipped="the original rejects these inputs " * 12)
    page = show(
        visit, idle, quantised.report.model_copy(update={"checks": (*quantised.report.checks, skipped)})
    )
    page.set_viewport_size(PHONE)
    expect(page.get_by_label("Checks")).to_contain_text("Skipped")
    widths = page.locator(".checks td.name").evaluate_all("cells => cells.map(cell => cell.clientWidth)")
    assert min(widths) > 150
    names = page.locator(".kernels td.name").evaluate_all(
        "cells => cells.map(c => [c.scrollWidth, c.clientWidth])"
    )
    assert names and all(300 < room == needed for needed, room in names)


def test_the_last_show_more_leaves_the_focus_in_its_card(visit, idle):
    page = show(visit, idle, Report(checks=[Check(label=f"sample {n}", max_error=0) for n in range(14)]))
    checks = page.get_by_label("Checks")
    checks.get_by_role("button", name="Show 4 more").press("Enter")
    expect(checks.get_by_role("row")).to_have_count(15)
    assert checks.evaluate("card => card.contains(document.activeElement)")
