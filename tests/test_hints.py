import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.base.errors import InvalidHintsError
from kiln.spec.hints import MAX_SIZE, MAX_TEXT_LENGTH, Extent, format_hints, hints_to_json, parse_hints

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def shape(*sizes):
    return tuple(Extent.fixed(size) if isinstance(size, int) else size for size in sizes)


@pytest.mark.parametrize(
    "text",
    [
        '{"ids": [1, 128], "mask": [1, 128]}',
        '\ufeff{\r\n\t"ids": [1, 128],\r\n\t"mask": [1, 128]\r\n}\r\n',
        '{"ids": [1, 128,], "mask": [1.0, "128"],}',
        '{"ids": "1x128", "mask": "[1, 128]"}',
        '{"ids": [1, 128], "mask": [1, 128], "ids": [1, 128]}',
        '\'{"ids": [1, 128], "mask": [1, 128]}\'',
        '"{\\"ids\\": [1, 128], \\"mask\\": [1, 128]}"',
        '"ids": [1, 128], "mask": [1, 128]',
        "{'ids': (1, 128), 'mask': [1, 128]}",
        "{ids: [1, 128], mask: [1, 128]}",
        "{\u201cids\u201d: [1, 128], \u2018mask\u2019:\u00a0[1, 128]}",
        "ids:1x128,mask:1x128",
        "ids:1X128, mask: 1 \u00d7 128,\n",
        "'ids':1x128,'mask':1x128",
        '"ids:1x128,mask:1x128"',
        "ids:[1,128] mask:[1,128]",
        "ids: [1, 128]\r\nmask: [1, 128]\r\n",
        "ids[1,128],mask [1,128]",
        "ids(1,128);mask=[1x128]",
        {"ids": (1, 128), "mask": "1x128"},
    ],
)
def test_spellings_of_a_shape_agree(text):
    assert parse_hints(text) == {"ids": shape(1, 128), "mask": shape(1, 128)}


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("n=128", Extent(128, 128, 128)),
        ("n: 0", Extent(0, 0, 0)),
        ("n = 1 .. 8", Extent(1, None, 8)),
        ("n=1-8", Extent(1, None, 8)),
        ("n=1\u20268", Extent(1, None, 8)),
        ("n=1..4..8", Extent(1, 4, 8)),
        ("n=4..4", Extent.fixed(4)),
        ('{"n": "1..8"}', Extent(1, None, 8)),
        ('{"n": {"min": 2, "opt": 4, "max": 8}}', Extent(2, 4, 8)),
        ("{'n': {'max': 8, 'opt': 4,}}", Extent(1, 4, 8)),
        ('{"n": {"min": 2, "opt": null, "max": 8}}', Extent(2, None, 8)),
        ("n=?", None),
        ('{"n": -1}', None),
        ("n:[]", ()),
        ("n:scalar", ()),
        ('{"n": []}', ()),
        ("{'n': (5,)}", shape(5)),
        ("n:-1x?x3", shape(None, None, 3)),
        ("{'n': [None, '?', 3]}", shape(None, None, 3)),
        ("n[1..8,128]", shape(Extent(1, None, 8), 128)),
        ("n:1..8x128", shape(Extent(1, None, 8), 128)),
        ("n:0x10", shape(0, 10)),
        ("{'n': [{'min': 1, 'opt': 2, 'max': 8}, 3]}", shape(Extent(1, 2, 8), 3)),
    ],
)
def test_dimensions(text, hint):
    assert parse_hints(text) == {"n": hint}


@pytest.mark.parametrize(
    "name", ["onnx::Conv_1", "x:0", "gpu_0/data_0", "input.1", "0", "x1", "a-b", "\u5165"]
)
@pytest.mark.parametrize(
    "entry", ["{}:1x3", "{}:[1,3]", "{}[1,3]", "{}=1x3", "'{}':1x3", "{} : (1, 3)", '"{}": [1, 3]']
)
def test_names_are_opaque(name, entry):
    hints = parse_hints(f"first:2 {entry.format(name)},last:4")
    assert hints == {"first": Extent.fixed(2), name: shape(1, 3), "last": Extent.fixed(4)}


def test_quotes_protect_any_name():
    assert parse_hints("'past + 1'=4, \"x[0], y\":[2]") == {"past + 1": Extent.fixed(4), "x[0], y": shape(2)}


@pytest.mark.parametrize("blank", [None, "", " \r\n", "\ufeff", "{}", "null", '""', {}])
def test_blank_means_no_hints(blank):
    assert parse_hints(blank) == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[1, 128]", "names no input"),
        ("1x128", "at '1x128'"),
        ("ids:1,128", "at '128'"),
        ("ids:1x128,mask", "at 'mask'"),
        ("ids:[1,128", "at 'ids:[1,128'"),
        ("n=1..", "at 'n=1..'"),
        ('{"ids": [1, 128]', "Close the brace"),
        ("ids:[1 128]", "'1 128' is not a dimension"),
        ("ids:[1,,128]", "not a list of dimensions"),
        ("ids:[1,1,024]", "thousands separators"),
        ("n=8..1", "smallest size first"),
        ('{"n": {"min": 1, "opt": 9, "max": 8}}', "9 is outside 1..8"),
        ('{"n": {"min": 1}}', "needs a max"),
        ('{"n": {"maximum": 1}}', "not 'maximum'"),
        ('{"n": {"max": 1, "max": 2}}', "max is given twice"),
        ('{"n": -2}', "between 0 and"),
        (f"n={MAX_SIZE + 1}", "between 0 and"),
        ('{"n": 1.5}', "1.5 is not a dimension"),
        ('{"n": true}', "True is not a dimension"),
        ('{"n": NaN}', "nan is not a dimension"),
        ('{"ids": ["batch", 128]}', "'batch' is not a dimension"),
        ('{"ids": [[1, 128]]}', "is not a dimension"),
        ('{"n": 1, "n": 2}', "two different"),
        ("n=1,n=2", "two different"),
        ('{"": 1}', "cannot name"),
        ('{"\\u001b[2J": 1}', r"'\x1b[2J' cannot name"),
    ],
)
def test_a_refusal_names_its_cause(text, cause):
    with pytest.raises(InvalidHintsError, match=re.escape(cause)):
        parse_hints(text)


@pytest.mark.parametrize("prefix", ["", "x:", "x:[", '{"x":'])
@pytest.mark.parametrize("unit", ["[", "{", "a:", "1x", ":1", "1..", "\u201c", ":\u201c", "9"])
def test_long_nonsense_gets_a_short_refusal(prefix, unit):
    with pytest.raises(InvalidHintsError) as refusal:
        parse_hints(prefix + unit * 20_000 + "!")
    assert len(refusal.value.message) < 400


def test_text_past_the_limit_is_refused():
    with pytest.raises(InvalidHintsError, match="characters long"):
        parse_hints("n=1," * MAX_TEXT_LENGTH)


sizes = st.integers(0, 600) | st.integers(0, MAX_SIZE)
ranges = st.lists(sizes, min_size=3, max_size=3).map(sorted)
dimensions = st.one_of(
    st.none(),
    sizes.map(Extent.fixed),
    ranges.map(lambda ends: Extent(*ends)),
    ranges.map(lambda ends: Extent(ends[0], None, ends[2])),
)
names = st.text(min_size=1).filter(str.isprintable)


@seeded
@given(st.dictionaries(names, dimensions | st.lists(dimensions, max_size=5).map(tuple), max_size=4))
def test_hints_survive_print_and_parse(hints):
    text = format_hints(hints)
    assert parse_hints(text) == hints
    assert parse_hints(hints_to_json(hints)) == hints
    assert parse_hints(text[:-1] + ",}") == hints  # No longer JSON, so the lenient reader takes it.


@seeded
@given(st.text("ab01x:=,.-?[](){}\"'\\ \n", max_size=24))
def test_any_text_is_refused_or_has_a_canonical_form(text):
    hints = None
    with suppress(InvalidHintsError):
        hints = parse_hints(text)
    assert hints is None or parse_hints(format_hints(hints)) == hints
