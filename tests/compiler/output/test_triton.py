import pytest

from tests.support import compile_artifact, model


@pytest.mark.parametrize(
    ("leading", "hints", "batch", "dims"),
    [
        ("batch", "batch=1..2", 2, "[4]"),
        ("batch", "batch=1", 0, "[1, 4]"),
        ("batch", "batch=2..8", 0, "[-1, 4]"),
        ("batch", None, 0, "[-1, 4]"),
        ("time", "time=1..8", 0, "[-1, 4]"),
    ],
)
def test_requests_are_merged_only_within_a_hinted_batch(tmp_path, leading, hints, batch, dims):
    graph = model(f"g (float[{leading}, 4] x) => (float[{leading}, 4] y) {{ y = Relu(x) }}")
    lines = (
        (compile_artifact(graph, tmp_path, hints=hints, verify=False).dir / "config.pbtxt")
        .read_text()
        .splitlines()
    )
    assert f"max_batch_size: {batch}" in lines
    assert ("dynamic_batching {}" in lines) == bool(batch)
    assert f'input {{ name: "x" data_type: TYPE_FP32 dims: {dims} }}' in lines
