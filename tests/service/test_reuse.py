"""Which files a job gets from its `source_job`."""

import pytest

from kiln.store.files import Role
from tests.support.stand_in import MODEL, accepted, assert_problem, post, succeed


def data(names, content):
    return [("data", (name, content)) for name in names.split()]


def ages(store, job, role):
    """The test's old files have three bytes, and its new ones more."""
    return {file.name: "old" if file.blob.size == 3 else "new" for file in store.jobs.files(job["id"], role)}


@pytest.mark.parametrize(
    ("earlier", "sent", "choice", "kept"),
    [
        ("weights/w.bin v.bin", "weights/w.bin", "", "v.bin"),
        ("weights/w.bin v.bin", "w.bin", "", "v.bin"),
        ("w.bin v.bin", "weights/w.bin", "", "v.bin"),
        ("a/w.bin b/w.bin", "b/w.bin", "", "a/w.bin"),
        ("a/w.bin b/w.bin", "w.bin", "0", "a/w.bin"),
        ("a/w.bin b/w.bin", "w.bin a/w.bin", "", ""),
        ("a/w.bin w.bin", "a/w.bin", "", "w.bin"),
        ("a/w.bin", "b/w.bin", "", "a/w.bin"),
        ("w.bin v.bin", "", "1", "v.bin"),
        ("w.bin v.bin", "", "None", ""),
    ],
)
def test_new_data_replaces_the_file_of_its_location(api, store, earlier, sent, choice, kept):
    source = accepted(api, *data(earlier, b"old"))
    job = accepted(api, *data(sent, b"newer"), source_job=source["id"], source_data=choice)
    wanted = dict.fromkeys(kept.split(), "old") | dict.fromkeys(sent.split(), "new")
    assert ages(store, job, Role.DATA) == wanted


@pytest.mark.parametrize("earlier", ["a/w.bin b/w.bin", "w.bin b/w.bin"])
def test_a_base_name_that_fits_two_files_is_refused(api, earlier):
    source = accepted(api, *data(earlier, b"old"))
    response = post(api, *data("w.bin", b"newer"), source_job=source["id"])
    assert_problem(response, 422, "invalid_request", f"could replace '{earlier.split()[0]}' or 'b/w.bin'")


def test_data_that_a_compiled_model_would_ignore_is_refused(api, store):
    source = succeed(store, accepted(api, *data("weights/w.bin", b"old")))["id"]
    for name in ("w_v2.bin", "other/w.bin"):
        response = post(api, *data(name, b"newer"), source_job=source)
        assert_problem(response, 422, "invalid_request", f"'{name}' would not be used")
    assert accepted(api, *data("w.bin", b"newer"), source_job=source)["data_files"] == ["w.bin"]
    assert accepted(api, MODEL, *data("w_v2.bin", b"newer"), source_job=source)["data_files"] == ["w_v2.bin"]


def test_a_new_model_gets_the_old_data_only_on_request(api, store):
    source = accepted(
        api, ("model", ("old.onnx", b"old")), *data("w.bin", b"old"), ("samples", ("s.npz", b"1"))
    )
    job = accepted(api, MODEL, source_job=source["id"], source_samples="all")
    assert ages(store, job, Role.MODEL) == {"m.onnx": "new"}
    assert (job["data_files"], job["sample_files"]) == ([], ["s.npz"])
    job = accepted(api, MODEL, source_job=source["id"], source_data="all")
    assert (job["data_files"], job["sample_files"]) == (["w.bin"], [])


def test_a_bad_choice_of_files_is_refused(api):
    source = accepted(api, *data("w.bin", b"old"))["id"]
    for part in ("source_data", "source_samples"):
        assert_problem(post(api, **{part: "all"}), 422, "invalid_request", f"{part} needs source_job")
        assert_problem(post(api, source_job=source, **{part: "1"}), 422, "invalid_request", "cannot take '1'")
    assert_problem(post(api, MODEL, MODEL, source_job=source), 422, "invalid_request", "exactly one")
