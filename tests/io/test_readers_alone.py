"""Each row is read by what it holds itself. Another row can at most have the file refused."""

import contextlib
import json
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

from refimpl import PrivateClassifier
from tests.io.reading import (
    LABELLED,
    STORE,
    Refused,
    jsonl,
    npz,
    parquet,
    read,
    read_all,
    read_unlabelled,
    saved,
    write,
)

TEXT = "--label label --text text"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_lines_end_only_at_whole_line_breaks(tmp_path, encoding):
    content = "\ufefftext,label\r\n上不 😀,x\rb,y".encode(encoding)  # 0x4E0A and 0x4E0D
    assert read(tmp_path, content, TEXT).texts == ["上不 😀", "b"]
    with pytest.raises(Refused, match=r"data\.csv is not text"):
        read(tmp_path, content[:-1], TEXT)


def test_a_joined_files_byte_order_mark_is_no_part_of_an_id(tmp_path):
    content = "who,a,label\nann,1,x\n\ufeffann,2,x\n"
    assert read(tmp_path, content, "--label label --group who").groups.tolist() == ["ann", "ann"]


@pytest.mark.parametrize("first", ["[9, 9]", "[9 9]", "[9,5; 9]", "[9|9]"])
def test_each_vector_is_split_by_its_own_separators(tmp_path, first):
    cells = [first, "[1,5]", "[1,5 2,5]", "[1,5;2]", "[1\n 2]"]
    data = read(tmp_path, "v,label\n" + "".join(f'"{cell}",x\n' for cell in cells))
    assert data.x[1:].tolist() == [[1, 5], [1.5, 2.5], [1.5, 2], [1, 2]]


def test_a_json_list_is_read_alike_beside_a_printed_one(tmp_path):
    content = jsonl({"v": "[1, 2]", "label": "x"}, {"v": ["1,5", "2,5"], "label": "x"})
    assert read(tmp_path, content, name="data.jsonl").x.tolist() == [[1, 2], [1.5, 2.5]]


@pytest.mark.parametrize(
    ("content", "features", "cause"),
    [
        ("a;b;label\n[1,2];3;x\n1,5;2,5;x\n", None, "line 3: column 'a' .* one number"),
        ("a;label\n1,-2;x\n1,5;x\n", ("a",), "line 3: column 'a' .* one number"),
        ("v,w,label\n[1 2],n,x\n1 2,[3 4],x\n", None, "line 3: column 'v' .* no brackets"),
    ],
)
def test_one_row_cannot_make_vectors_of_the_others_cells(tmp_path, content, features, cause):
    with pytest.raises(Refused, match=cause):
        read(tmp_path, content, LABELLED + " --features a" * bool(features))


@pytest.mark.parametrize(
    ("header", "odd", "usual", "flags"),
    [
        ("a;b", "[0, 10];1", "(10, 20];1", LABELLED),
        ("a;b", "[0, 10];1", "1|2;1", f"{LABELLED} --features a --features b"),
        ("a;b", "none;1", "1|2;1", f"{LABELLED} --features a"),
        ("key;b", "none;1", "[1, 2];1", LABELLED),
        ("title;body", "none;[3]", "[1, 2];[3]", LABELLED),
        ("title;v", "none;[3]", "[1, 2];[3]", LABELLED),
        ("a;v", "1,5;[1.5, 2]", "1,5;[1, 2]", LABELLED),
        ("a;b", "1,5;3.5", "1,5;3", "--target b"),
    ],
)
def test_an_odd_first_row_is_refused_or_changes_no_other(tmp_path, header, odd, usual, flags):
    rows = f"{usual};x\n" * 3
    without = read(tmp_path, f"{header};label\n{rows}", flags)
    with contextlib.suppress(Refused):
        data = read(tmp_path, f"{header};label\n{odd};x\n{rows}", flags)
        assert data.feature_names == without.feature_names
        np.testing.assert_array_equal(data.x[1:], without.x, strict=True)


@pytest.mark.parametrize(
    "vector", [["1", "2"], {"type": 1, "size": 0, "indices": [], "values": [1.0, 2.0]}]
)
def test_a_first_row_with_no_vector_makes_no_categories_of_the_others(tmp_path, vector):
    assert read(tmp_path, parquet(v=[vector], label=["x"])).x[0, 1] == 2
    with pytest.raises(Refused, match="column 'v'"):
        read(tmp_path, parquet(v=[None, vector], label=["x", "x"]))


def test_a_key_that_the_first_batch_lacks_is_not_dropped(tmp_path):
    usual = {"text": "a" * 2**19, "label": "x"}
    with pytest.raises(Refused, match="column 'k' first appears"):
        read(tmp_path, jsonl(usual, usual | {"k": 1}), TEXT, "data.jsonl")
    assert len(read(tmp_path, jsonl(usual, usual | {"url": 1}), TEXT, "data.jsonl").x) == 2


def test_no_row_is_taken_for_the_header_under_another_separator(tmp_path):
    rows = ["a;b,x,", "c;d,x,", "e;f,x,1", "g;text;label;h,x,", "i;j;k;l,x,", "m;n;o;p,x,"]
    data = read(tmp_path, "text,label,note\n" + "\n".join(rows), f"{TEXT} --ignore note")
    assert data.texts == [row.split(",")[0] for row in rows]


@pytest.mark.parametrize(
    ("content", "asked"),
    [
        ('"[1, 2]",cat\n"[3, 4]",dog\n', "--label cat"),
        ("3,5,cat\n1,2,dog\n4,4,cat\n", "--label cat"),
        ("3,5,1\n4,2,0\n", "--label 1"),
        ("3,#DIV/0!,7,a\n1,2,3,b\n", "--label a --classes a,b"),
        ("3,missing,7,a\n1,2,3,a\n", "--label a"),
        ("0,34,52000\n1,51,61000\n", "--label 0 --classes 0,1"),
        ("0,34,52000,yes\n1,51,61000,no\n", "--label yes --classes yes,no"),
    ],
)
def test_a_first_row_is_never_saved_as_names(tmp_path, content, asked):
    with pytest.raises(Refused, match=r"add a header .* or .* --features"):
        read(tmp_path, content, asked)


@pytest.mark.parametrize(("header", "label"), [("0,1,2", "2"), ("2024,2019,label", "label")])
def test_numbered_columns_are_a_header(tmp_path, header, label):
    data = read(tmp_path, f"{header}\n5,6,2\n", f"--label {label}")
    assert data.feature_names == tuple(header.split(",")[:2])


def test_a_quote_over_many_rows_of_text_is_refused_without_a_class_list(tmp_path):
    with pytest.raises(Refused, match="line 2: a quote stays open over 3 lines"):
        read(tmp_path, 'text,label\n"best,a\nfine,b\n5",a\n', TEXT)
    assert len(read(tmp_path, 'text,label\n"Hello, you\nbye",a\n', TEXT).x) == 1


def test_one_records_key_does_not_hide_the_others(tmp_path):
    content = jsonl({"Text": "one", "label": "x"}, {"text": "two", "LABEL": "y"})
    data = read(tmp_path, content, TEXT, "data.jsonl")
    assert (data.texts, data.labels.tolist()) == (["one", "two"], ["x", "y"])


def test_one_record_does_not_order_the_features(tmp_path):
    usual, odd = {"b": 1, "a": 2, "label": "x", "id": 1}, {"a": 2, "b": 1, "label": "x", "id": 2}
    by_row, by_person = "--label label --ignore id", "--label label --group id"
    assert read_all(tmp_path, "jsonl", jsonl(odd, usual, usual), flags=by_row).x[0, 0] == 1
    for shards, asked in [
        ([jsonl(odd, usual)], by_row),
        ([jsonl(odd), jsonl(usual, usual)], by_row),
        ([jsonl(odd, odd, odd, usual, usual)], by_person),
    ]:
        with pytest.raises(Refused, match="write them in one order"):
            read_all(tmp_path, "jsonl", *shards, flags=asked)
    data = read_all(
        tmp_path, "jsonl", jsonl(odd, usual), flags=f"{by_row} --features b --features a"
    )
    assert data.x.tolist() == [[1, 2], [1, 2]]


@pytest.mark.parametrize(
    ("suffix", "shards"),
    [
        ("csv", ["B,a,label\n", "a,b,label\n1,2,x\n"]),
        ("parquet", [parquet(B=[], a=[], label=[]), parquet(a=[1], b=[2], label=["x"])]),
    ],
)
def test_the_first_shard_names_the_features_even_with_no_rows(tmp_path, suffix, shards):
    data = read_all(tmp_path, suffix, *shards)
    assert (data.feature_names, data.x.tolist()) == (("B", "a"), [[2, 1]])


def test_no_shard_decides_the_vectors_name_or_the_float_type(tmp_path):
    with pytest.raises(Refused, match="feature columns: 'v', 'w'"):
        read_all(tmp_path, "csv", "v,label\n[1 2],x\n", "w,label\n[1 2],x\n")
    shards = [npz(X=np.eye(2, dtype=dtype), label=[0, 1]) for dtype in ("f2", "f4", "f8")]
    assert read_all(tmp_path, "npz", *shards[:2]).x.dtype == "f4"
    with pytest.raises(Refused, match=r"2\.npz are float64"):
        read_all(tmp_path, "npz", *shards)


PRINTED = [
    "(0.5, -2.0, 3.0,)",
    "['0.5', '-2', '3']",
    "[Decimal('0.5'), Decimal('-2'), Decimal('3')]",
    "array('f', [0.5, -2.0, 3.0])",
    "[np.float16(0.5), np.float16(-2.0), np.float16(3.0)]",
    "array([[ 0.5, -2. ,\n         3. ]], shape=(1, 3), dtype=float32)",
    "[[ 0.5 -2.\n   3. ]]",
    "tensor([ 0.5, -2., 3.], device='cuda:0', dtype=torch.bfloat16,\n  grad_fn=<DivBackward0>)",
    "Parameter containing:\ntensor([[ 0.5000, -2.0000,  3.0000]], requires_grad=True)",
    "[tensor(0.5000), tensor(-2.), tensor(3.)]",
    "Array([ 0.5, -2. ,  3. ], dtype=float32, weak_type=True)",
    "tf.Tensor([ 0.5 -2.   3. ], shape=(3,), dtype=float32)",
    "<tf.Tensor: shape=(1, 3), dtype=float32, numpy=array([[ 0.5, -2. ,  3. ]], dtype=float32)>",
    "'[0.5,-2,3]'::vector",
    "Vector([0.5, -2.0, 3.0])",
    "c(0.5, -2, 3e+00)",
    "[1]  0.5 -2.0\n[3]  3.0",
    "Float32[0.5, -2.0, 3.0]",
]


@pytest.mark.parametrize("cell", PRINTED)
def test_a_vector_as_any_program_prints_it(tmp_path, cell):
    others = "".join(f'"{other}",x\n' for other in PRINTED)
    data = read(tmp_path, f'v,label\n"{cell}",x\n{others}')
    assert data.x.tolist() == [[0.5, -2, 3]] * (1 + len(PRINTED))


@pytest.mark.parametrize(
    "cell", ["-1,875;0,5", "[−1.875, 0.5]", '["-1.875", "0.5"]', "[-1,875, 0,5]", "[-1,875 0,5]"]
)
def test_a_printed_vector_is_the_same_in_a_file_and_in_python(tmp_path, cell):
    content = 'v,label\n"{}",x\n'.format(cell.replace('"', '""'))
    assert read(tmp_path, content, "--label label --features v").x.tolist() == [[-1.875, 0.5]]
    model = PrivateClassifier(classes=[0, 1], method="adam", steps=1).fit(np.eye(2), [0, 1])
    assert model.predict_proba([cell]).tolist() == model.predict_proba([[-1.875, 0.5]]).tolist()


def wide(cells, separator=",", ending="\n"):
    """A table whose column b ends in `cells`, far enough down for numbers to be parsed as such."""
    cells = ["0." + "0" * 1000] * 600 + cells
    rows = [[*"abcdefghi", "label"], *(["0.5", cell, *"1234567", "007"] for cell in cells)]
    return ending.join(map(separator.join, rows))


@pytest.mark.parametrize("odd", ["-2", " -2", '"-2"', "−2"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", ",\n"])
def test_an_odd_cell_changes_no_bit_of_the_other_numbers(tmp_path, odd, ending):
    # The first lies just above a tie between two float32, and on it once it is a float64.
    cells = ["1.000000059604644775390625001", "1e-46", "+.5", "16777217", "-0.0", "3.", odd]
    data = read(tmp_path, wide(cells, ending=ending))
    assert data.x[-7:, 1].tobytes() == np.float32([1, 0, 0.5, 2**24, -0.0, 3, -2]).tobytes()
    assert (data.x[:, 2:] == np.arange(1, 8)).all()
    assert data.labels.tolist() == ["007"] * 607


@pytest.mark.parametrize("flags", [LABELLED, STORE])
def test_an_odd_cell_in_a_later_batch_is_read_or_placed(tmp_path, flags):
    x = read_all(tmp_path, "csv", wide(["word"], ";"), flags=flags).x
    assert np.argwhere(np.isnan(x)).tolist() == [[600, 1]]
    with pytest.raises(Refused, match="line 602: column 'b' holds '1,234'"):
        read_all(tmp_path, "csv", wide(["1,234"], ";"), flags=flags)


@pytest.mark.parametrize(("first", "last"), [("0,5", "1.234"), ("1", "1.000;x\n0,5")])
def test_a_point_among_decimal_commas_is_refused_in_any_batch(tmp_path, first, last):
    rows = "a;label\n" + f"{first};{'x' * 1000}\n" * 600
    assert read(tmp_path, rows + "2,5;x\n").x[-1] == 2.5
    with pytest.raises(Refused, match=r"line 60[23]: column 'a' holds"):
        read(tmp_path, f"{rows}{last};x\n")


@pytest.mark.parametrize("names", ["a,b", "0,1"])
def test_empty_rows_and_a_repeated_header_are_skipped_in_any_batch(tmp_path, names):
    header, rows = f"{names},label\n", f"0.5,1,{'x' * 1000}\n" * 600
    for odd in (header, ",,\n", "\n"):
        assert len(read(tmp_path, f"{header}{rows}{odd}2,3,y\n").x) == 601


def test_a_short_row_and_a_long_one_do_not_make_up_for_each_other(tmp_path):
    content = wide(["1", "x", "2,2"]).replace("x,", "")
    with pytest.raises(Refused, match="line 603: 9 cells"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "vectors",
    [
        pa.FixedSizeListArray.from_arrays(np.float16([0.5, -2]), 2),
        [[Decimal("0.5"), Decimal("-2")]],
        [[[0.5, -2.0]]],
    ],
    ids=["float16", "decimal", "one-row matrix"],
)
def test_a_typed_vector_of_any_kind(tmp_path, vectors):
    assert read(tmp_path, parquet(v=vectors, label=["x"])).x.tolist() == [[0.5, -2]]


def test_a_sparse_matrix_with_a_damaged_index_is_refused(tmp_path):
    content = npz(format=b"csr", shape=[1, 2], data=[1.0], indices=[10**9], indptr=[0, 1])
    with pytest.raises(Refused, match="is damaged"):
        read_unlabelled(tmp_path, content, 2, name="a.npz")


@pytest.mark.parametrize("features", [None, ("body",)])
@pytest.mark.parametrize("text", ["My secret, 12 of them", "Secret... and so on"])
def test_raw_text_gets_advice_and_stays_out_of_the_message(tmp_path, text, features):
    for name, content in {
        "data.csv": f'body,label\n"{text}",x\nsecret number two is longer,y\n',
        "data.jsonl": json.dumps({"body": text, "label": "x"}),
        "data.parquet": parquet(body=[text], label=["x"]),
        "data.npz": npz(**{"body" if features else "X": [text]}, label=["x"]),
    }.items():
        with pytest.raises(Refused, match=r"embed it first, with --text") as refusal:
            read(tmp_path, content, LABELLED + " --features body" * bool(features), name)
        assert not re.search("secret", str(refusal.value).replace(str(tmp_path), ""), re.I)


@pytest.mark.parametrize("show", [str, repr, lambda v: json.dumps(v.tolist(), indent=1)])
def test_a_lone_column_of_wrapped_vectors_is_not_taken_for_a_stray_quote(tmp_path, show):
    x = np.arange(120).reshape(3, 40) / 4
    content = "v\n" + "".join(f'"{show(row)}"\n' for row in x)
    np.testing.assert_array_equal(read_unlabelled(tmp_path, content, 40), x)


def test_a_byte_that_is_no_text_is_named_by_its_line(tmp_path):
    with pytest.raises(Refused, match="line 3 is not text in utf-8"):
        read(tmp_path, b"text,label\nfine,a\n\x81,b\n", TEXT)


@pytest.mark.parametrize("first", ["3,5,7", ",0.5,0.7", "NA,5,7", '"[1, 2]"'])
def test_a_first_row_with_no_label_is_no_header(tmp_path, first):
    with pytest.raises(Refused, match="add a header"):
        read_unlabelled(tmp_path, first + ('\n"[3, 4]"' if "[" in first else "\n1,2,4"), 3)


@pytest.mark.parametrize(
    "header", ["400,450,500", "0,2,3", "mean,0.25,max", "0.123,<0.01,-7.25", "500,450,400"]
)
def test_with_the_labels_apart_a_header_of_numbers_needs_its_flag(tmp_path, header):
    flags = f"--labels {write(tmp_path / 'y.txt', 'x')}"
    with pytest.raises(Refused, match="--header-line"):
        read(tmp_path, content := f"{header}\n7,5,6\n", flags)
    assert read(tmp_path, content, f"{flags} --header-line 1").x.tolist() == [[7, 5, 6]]


def test_a_lone_row_is_not_taken_for_an_empty_table(tmp_path):
    with pytest.raises(Refused, match="add a header"):
        read_unlabelled(tmp_path, "0.5,2\n", 2)


def test_a_bad_first_row_is_not_taken_for_the_header_under_a_title(tmp_path):
    with pytest.raises(Refused, match="line 2"):
        read_unlabelled(tmp_path, "a,b\nn/a,n/a\n1,2\n", 2)


def test_a_row_that_may_be_the_header_again_is_not_skipped_in_silence(tmp_path):
    with pytest.raises(Refused, match="line 3 repeats the header"):
        read_unlabelled(tmp_path, "0,1\n5,6\n0,1\n7,8\n", 2)


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_a_sparse_matrix_in_any_form(tmp_path, form):
    x = np.eye(5, dtype=np.float32)[::-1]
    content = saved(scipy.sparse.save_npz, scipy.sparse.csr_matrix(x).asformat(form))
    np.testing.assert_array_equal(read_unlabelled(tmp_path, content, 5, name="a.npz"), x)
