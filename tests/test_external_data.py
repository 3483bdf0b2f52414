import os

import onnx
import pytest

import kiln
from kiln.base.errors import InvalidModelError
from kiln.base.file_contents import contains
from kiln.spec.external_data import data_files, locations, place_by_base_name, without_links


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


@pytest.mark.parametrize(
    ("links", "is_taken"),
    [
        ({"snapshots/abc/w/x": "other"}, True),
        ({"snapshots/abc/w/x": "../../../blobs/1"}, True),
        ({"snapshots/abc/w/x": "../../../blobs/2", "blobs/2": "../../blobs/ab/cd"}, True),
        ({"snapshots/abc/w/x": "../../../secret"}, False),
        ({"snapshots/abc/w/x": "../../../blobs/2", "blobs/2": "../secret"}, False),
        ({"snapshots/abc/w/x": "../../../../another/blobs/1"}, False),
        ({"snapshots/abc/w": "../../outside"}, False),
    ],
)
def test_a_link_is_taken_only_to_the_models_own_data(tmp_path, links, is_taken):
    repository = tmp_path / "repository"
    files = ["blobs/1", "secret", "outside/x", "../another/blobs/1", "../blobs/ab/cd"]
    files += [
        "../blobs/.huggingface-shared-blobs",
        *["snapshots/abc/w/other"] * ("snapshots/abc/w" not in links),
    ]
    for name in (*files, *links):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).symlink_to(links[name]) if name in links else (repository / name).write_text(name)
    model = model_naming(repository / "snapshots/abc", "w/x")
    if is_taken:
        with without_links(model, data_files(model)) as copy:
            assert not (copy.parent / "w/x").is_symlink()
            assert (copy.parent / "w/x").read_text() == (model.parent / "w/x").read_text()
        return
    for compile_ in (kiln.compile, kiln.Client("127.0.0.1:0").compile):  # Nothing is sent.
        for source in (model, model.parent):
            with pytest.raises(InvalidModelError, match="a link that leads outside"):
                compile_(source)


def test_hard_links_and_a_linked_model_bring_their_data(tmp_path):
    (tmp_path / "links").mkdir()
    model = model_naming(tmp_path, "w")
    (tmp_path / "w").write_text("weights")
    with without_links(model, data_files(model)) as same:
        assert same == model
    os.link(tmp_path / "w", tmp_path / "again")
    for name in ("m.onnx", "w"):
        (tmp_path / "links" / name).symlink_to(f"../{name}")
    for each in (model, tmp_path / "links/m.onnx"):
        with without_links(each, data_files(each)) as copy:
            assert (copy.parent / "w").lstat().st_nlink == 1 and (copy.parent / "w").read_text() == "weights"


@pytest.mark.parametrize("start", [0, 2**20 - 3, 2**20])
def test_a_search_sees_across_its_chunks(tmp_path, start):
    (tmp_path / "file").write_bytes(bytes(start) + b"location")
    assert contains(tmp_path / "file", b"location")
    assert not contains(tmp_path / "file", b"locations")
