import onnx
import pytest

from kiln.base.errors import InvalidModelError
from kiln.base.file_contents import contains
from kiln.spec.external_data import locations, place_by_base_name


def model_naming(folder, *names):
    """The first location is an initializer's. The others are constants inside a branch."""
    first, *others = tensors = [onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL) for _ in names]
    for tensor, name in zip(tensors, names, strict=True):
        tensor.external_data.add(key="location", value=name)
    branch = onnx.GraphProto(node=[onnx.helper.make_node("Constant", [], [], value=t) for t in others])
    graph = onnx.GraphProto(
        initializer=[first], node=[onnx.helper.make_node("If", [], [], then_branch=branch)]
    )
    (folder / "m.onnx").write_bytes(onnx.ModelProto(graph=graph).SerializeToString())
    return folder / "m.onnx"


def test_only_locations_inside_the_folder_are_listed(tmp_path):
    assert locations(model_naming(tmp_path, "./a.bin", "w/b.bin", "../c.bin", "/d.bin")) == [
        "a.bin",
        "w/b.bin",
    ]


def test_a_base_name_goes_to_the_one_location_that_lacks_a_file(tmp_path):
    model = model_naming(tmp_path, "a/w.bin", "b/w.bin")
    (tmp_path / "w.bin").write_text("b")
    with pytest.raises(InvalidModelError, match=r"'a/w.bin' or 'b/w.bin'"):
        place_by_base_name(model)

    (tmp_path / "a").mkdir()
    (tmp_path / "a/w.bin").write_text("a")
    place_by_base_name(model)
    assert [(tmp_path / name).read_text() for name in ("a/w.bin", "b/w.bin")] == ["a", "b"]


@pytest.mark.parametrize("start", [0, 2**20 - 3, 2**20])
def test_a_search_sees_across_its_chunks(tmp_path, start):
    (tmp_path / "file").write_bytes(bytes(start) + b"location")
    assert contains(tmp_path / "file", b"location")
    assert not contains(tmp_path / "file", b"locations")
