import pickle
import re
import subprocess
import sys

import pytest

from kiln.base.errors import InvalidHintsError, InvalidOptionsError, InvalidTargetError, KilnError
from kiln.spec.hints import Extent
from kiln.spec.options import Options
from kiln.spec.request import CompileRequest


@pytest.mark.parametrize("blank", [None, "", " \n"])
def test_blank_parts_mean_the_defaults(blank):
    request = CompileRequest.parse(blank, blank, blank)
    assert request == CompileRequest()
    assert (request.target, request.options.keep, request.options.verify) == ("cpu", "faster", True)


def test_a_request_survives_json():
    options = {
        "blocklist_nodes": [3, "3", "0-50"],
        "profiles": [{"n": 0}],
        "rtol": 0.01,
        "model_id": "\u00e9",
    }
    request = CompileRequest.parse("x[?,1..8] n=1..4..8 s:[]", "X86_64_v3", options)
    assert request.shape_hints == {"x": (None, Extent(1, None, 8)), "n": Extent(1, 4, 8), "s": ()}
    assert request.options.blocklist_nodes == (3, "3", "0-50")
    assert CompileRequest.model_validate_json(request.model_dump_json()) == request


def test_equal_requests_have_equal_json():
    one = CompileRequest.parse("b=2,a:1x3", None, '{"require_full": true, "profiles": [{"m": 1, "n": 2}]}')
    other = CompileRequest.parse(
        {"a": [1, 3], "b": "2..2"}, "cpu", {"keep": "all", "require_full": True, "profiles": {"n": 2, "m": 1}}
    )
    assert one.model_dump_json() == other.model_dump_json()


@pytest.mark.parametrize("options", [{"require_full": True}, {"verify": "false", "keep": "faster"}])
def test_options_that_imply_keeping_everything(options):
    assert Options.parse(options).keep == "all"


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{\r\n"threads": 2,\r\n"blocklist_ops": ["Conv", "Relu"]\r\n}\r\n',
        '{"threads": "2", "blocklist_ops": "Conv, Relu", "keep": null}',
        '{"threads": 2.0, "threads": 2, "blocklist_ops": ["Conv,Relu"]}',
    ],
)
def test_spellings_of_options_agree(text):
    assert Options.parse(text) == Options(threads=2, blocklist_ops=("Conv", "Relu"))


def test_choices_ignore_case_and_labels_stay_as_typed():
    assert Options.parse({"keep": " ALL ", "model_id": ""}) == Options(keep="all")
    assert Options.parse({"model_id": "Model\u00a01"}).model_id == "Model\u00a01"


def test_a_tensor_name_keeps_its_comma():
    assert Options.parse({"outputs": "a,b"}).outputs == ("a,b",)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"thread": 2}', "Unknown option 'thread'. Did you mean 'threads'?"),
        ('{"zzz": null}', "Unknown option 'zzz'. Use keep, "),
        ('{"keep": "some"}', "'faster' or 'all'"),
        ('{"threads": 0, "min_ops": "few"}', "integer. Option threads cannot take 0"),
        ('{"threads": true}', "takes a number"),
        ('{"rtol": NaN}', "finite"),
        ('{"timeout_seconds": 0}', "greater than 0"),
        ('{"blocklist_nodes": [-1]}', "position from 0"),
        ('{"profiles": [{"n": -1}]}', "Option profiles cannot take -1"),
        ('{"model_id": "a\\u0000b"}', "control characters"),
        ('{"debug": true, "debug": false}', "two different values"),
        ("{debug: true}", "names in quotes"),
        ("[" * 5000, "not valid JSON"),
        ("[]", "must be a JSON object"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_option_is_named(text, cause):
    with pytest.raises(InvalidOptionsError, match=re.escape(cause)):
        CompileRequest.parse(options=text)


def test_each_part_has_its_own_error():
    with pytest.raises(InvalidHintsError):
        CompileRequest.parse("x")
    with pytest.raises(InvalidTargetError):
        CompileRequest.parse(target="x")


def test_every_option_is_described_in_the_schema():
    properties = CompileRequest.model_json_schema()["$defs"]["Options"]["properties"]
    assert [name for name in Options.model_fields if not properties[name].get("description")] == []
    assert properties["threads"]["anyOf"][0]["minimum"] == 1


@pytest.mark.parametrize("error", [InvalidHintsError("why"), KilnError("why", code="special")])
def test_errors_cross_process_boundaries(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.code, copy.message, str(copy)) == (type(error), error.code, "why", "why")


def test_the_shared_types_import_nothing_heavy():
    script = "import sys, kiln.spec.request, kiln.artifact; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"tvm", "onnx", "onnxruntime", "numpy"} & set(loaded.split())


@pytest.mark.parametrize(
    "text",
    [
        '{"model_id": "it\'s, }", "verify": false, "blocklist_ops": ["Erf",],},',
        "{\u201cmodel_id\u201d: \u201cit's, }\u201d,\u00a0\u2018verify\u2019: False, "
        "'blocklist_ops': ['Erf']}",
    ],
)
def test_options_take_the_commas_and_quotes_that_hints_do(text):
    assert Options.parse(text) == Options(model_id="it's, }", verify=False, blocklist_ops=("Erf",))
