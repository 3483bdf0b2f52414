"""How a report is shown: large graphs, odd ones, and those of an older Kiln."""

import random
import re

import pytest
from playwright.sync_api import expect

from kiln.spec.report import (
    Check,
    FallbackNode,
    KernelCall,
    Node,
    Partition,
    Precision,
    Report,
    Summary,
    Tensor,
    Timing,
)
from tests.support.report_view import assert_readable, show

pytestmark = pytest.mark.slow

BOXES_AND_EDGES = """async report => {
    const { rowsOf, edgesOf } = await import("./page/graph/rows.js");
    const { firstShown, folded } = await import("./page/graph/folding.js");
    const rows = rowsOf(report, 3);
    return [rows, folded(rows, firstShown(rows))].map(rows => {
        const boxes = rows.flat();
        const edges = edgesOf(rows).map(({ from, to }) => [boxes.indexOf(from), boxes.indexOf(to)]);
        return [boxes.map(box => (box.nodes ?? box.tensors).map(item => item.name)), edges];
    });
}"""


def tensors(*names):
    return tuple(Tensor(name=name, dtype="float32", shape=("n", 8)) for name in names)


def tangled_report(partition_count):
    """Partitions of 14 nodes with 6 nodes on ORT after each. Some edges reach far back."""
    dice = random.Random(0)
    made = [f"x{number}" for number in range(30)]
    inputs, partitions, fallback = tensors(*made), [], []

    def sources():
        return tuple({dice.choice(made[-6:]), dice.choice(made if dice.random() < 0.1 else made[-6:])})

    for number in range(partition_count):
        name = f"partition_{number}"
        nodes = tuple(Node(name=f"{name}/{nth}", op_type="Relu") for nth in range(14))
        share = 0.4 if number == partition_count // 2 else 0.6 / partition_count
        edges = {"inputs": tensors(*sources()), "outputs": tensors(name)}
        partitions.append(Partition(name=name, nodes=nodes, compiled_share=share, **edges))
        made.append(name)
        for nth in range(6):
            name = f"ort_{number}/{nth}"
            edges = {"inputs": sources(), "outputs": (name,)}
            fallback.append(FallbackNode(name=name, op_type="Sin", reason=f"Reason {nth % 2}.", **edges))
            made.append(name)
    return Report(inputs=inputs, outputs=tensors(made[-1]), partitions=partitions, fallback_nodes=fallback)


def test_a_graph_of_6000_nodes_is_folded_and_opens_where_asked(visit, idle):
    page = show(visit, idle, tangled_report(300))
    graph, details = page.get_by_label("Partitioned graph", exact=True), page.get_by_label("Selected box")
    expect(graph).to_contain_text("4,200 nodes in 300 partitions")
    expect(details.get_by_role("heading", level=3)).to_have_text("partition_150")
    assert page.locator(".box").count() < 20
    assert_readable(page)

    page.locator(".box.fold").last.press("Enter")
    details.get_by_role("button", name="partition_155").click()
    expect(page.locator(".box:focus")).to_contain_text("partition_155")
    expect(details).to_contain_text("partition_155/0")
    page.locator(".box.fold").first.click()
    details.get_by_role("button", name="Unfold").click()
    expect(graph.get_by_role("button", name=re.compile(r"^partition_5\b"))).to_be_visible()
    assert_readable(page)

    reasons = page.get_by_label("Left on ONNX Runtime")
    expect(reasons.get_by_role("heading", level=3)).to_have_text([re.compile(r"Sin\s.900")] * 2)
    reasons.get_by_role("button", name="Show 100 more of 896").first.click()
    expect(reasons.locator(".names li")).to_have_count(108)

    graph.get_by_role("button", name=re.compile(r"^partition_5\b")).press("Enter")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.querySelector('.graph svg').clientWidth < 360")
    expect(page.locator(".box:focus")).to_have_attribute("aria-pressed", "true")
    expect(details.get_by_role("heading", level=3)).to_have_text("partition_5")
    assert_readable(page)


def test_boxes_hold_each_node_once_keep_every_edge_and_form_no_cycle(visit, idle):
    report = tangled_report(40)
    steps = {node.name: node.inputs for node in report.fallback_nodes}
    steps |= {part.nodes[0].name: [tensor.name for tensor in part.inputs] for part in report.partitions}
    for boxes, edges in visit(idle.http).evaluate(BOXES_AND_EDGES, report.model_dump(mode="json")):
        held = [(name, index) for index, names in enumerate(boxes[:-1]) for name in names]
        box_of = dict(held)
        assert len(held) == len(box_of) == 30 + 40 * 20
        box_of |= {part.name: box_of[part.nodes[0].name] for part in report.partitions}
        wanted = {(box_of[source], box_of[name]) for name, sources in steps.items() for source in sources}
        wanted.add((box_of[report.outputs[0].name], len(boxes) - 1))
        assert set(map(tuple, edges)) == {(start, end) for start, end in wanted if start != end}
        assert all(start < end for start, end in edges)


def test_an_untimed_report_of_an_older_kiln_says_what_it_lacks(visit, idle):
    nodes = Node(name="a", op_type="Relu"), Node(name="b", op_type="Conv")
    calls = [
        KernelCall(kernel=n.name, family="map", nodes=(n.name,), flops=1000**f) for f, n in enumerate(nodes)
    ]
    report = Report(
        summary=Summary(max_error=float("inf")),
        partitions=[Partition(name="partition_0", nodes=nodes, calls=calls)],
        fallback_nodes=[FallbackNode(name="c", op_type="TopK", reason="No rule.", remedy="Try this.")],
        precision=Precision(name="fp16", nodes=nodes[1:], rtol=0.01, atol=0.001),
    )

    class OlderReport(Report):
        def model_dump_json(self):
            newer = {
                "fallback_nodes": {0: {"inputs", "outputs"}},
                "partitions": {0: {"calls": {"__all__": {"milliseconds"}}}},
            }
            return super().model_dump_json(exclude=newer)

    page = show(visit, idle, OlderReport(**dict(report)))
    expect(page.get_by_label("Summary")).to_contain_text(re.compile("not timed.*∞.*Not checked"))
    expect(page.get_by_label("Slowest kernels")).to_contain_text(re.compile("Conv.*1 kFLOP.*Relu.*not timed"))
    expect(page.get_by_text("does not say how the nodes on ONNX Runtime are connected")).to_be_visible()
    expect(page.locator(".box")).to_have_count(2)
    expect(page.get_by_label("Left on ONNX Runtime")).to_contain_text(
        re.compile("No rule.*To compile: Try this")
    )
    expect(page.get_by_label("Precision", exact=True).last).to_contain_text("In fp16Conv")


def test_the_whole_result_is_told(visit, idle):
    nodes = [Node(name=f"layer {number}", op_type="Relu") for number in range(18)]
    calls = [KernelCall(kernel="k", family="map", nodes=(node.name,), milliseconds=1) for node in nodes]
    report = Report(
        summary=Summary(
            speedup=1.06, speedup_interval=(0.9, 1.2), speedup_verdict="within_noise", compiled_share=0.9
        ),
        partitions=[Partition(name="partition_0", nodes=nodes, calls=calls)],
        fallback_nodes=[FallbackNode(name="c", op_type="TopK", reason="No rule.")],
        timings=[
            Timing(
                original_ms=10,
                compiled_ms=10.4,
                speedup=1.06,
                speedup_interval=(0.9, 1.2),
                verdict="within_noise",
            ),
            Timing(
                original_ms=10,
                compiled_ms=10.1,
                speedup=1.02,
                speedup_interval=(1.01, 1.03),
                verdict="faster",
            ),
            Timing(
                original_ms=49, compiled_ms=50, speedup=0.98, speedup_interval=(0.97, 0.99), verdict="slower"
            ),
            Timing(label="largest", original_ms=4, compiled_ms=2, speedup=2),
        ],
        checks=[
            Check(dimensions={"n": 3}, max_error=2e-4, output_errors={"boxes": 1e-7, "scores": 2e-4}),
            Check(label="awkward", skipped="the original rejects these inputs"),
        ],
    )
    page = show(visit, idle, report)
    expect(page.get_by_label("Summary")).to_contain_text(re.compile(r"0\.90. to 1\.20., within noise"))
    latency = page.get_by_label("Latency")
    expect(latency.get_by_role("heading", level=3)).to_have_text(
        [
            re.compile(r"1\.06. 0\.90. to 1\.20., within noise$"),
            re.compile(r"1\.02. 1\.01. to 1\.03.$"),
            re.compile(r"0\.99., slower$"),
            re.compile(r"timed2\.00.$"),
        ]
    )
    expect(latency).to_contain_text("far below the hints' maximum")
    expect(page.get_by_label("Checks")).to_contain_text(
        re.compile("Skipped: the original rejects.*n=3scores: 2.0e-4boxes: 1.0e-7")
    )
    kernels = page.get_by_label("Slowest kernels")
    expect(kernels).to_contain_text("Shares leave out the nodes on ONNX Runtime")
    kernels.get_by_text("map · 18 nodes").press("Enter")
    expect(kernels.get_by_text("layer 17")).to_be_visible()
