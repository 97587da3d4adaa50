import contextlib
import csv
import gzip
import io
import json
import os
import re
import threading
import time
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import scipy.sparse

import refimpl
from refimpl import limits
from tests.io.reading import (
    LABELLED,
    Refused,
    command,
    jsonl,
    npz,
    parquet,
    read,
    read_path,
    read_unlabelled,
    saved,
    write,
)

CLEAN = "a,b,label\n1,-2.5,007\n3e-1,4,NA\n5,6,café\n"
X, LABELS = np.float32([[1, -2.5], [0.3, 4], [5, 6]]), ["007", "NA", "café"]


def gzipped(content):
    return gzip.compress(content, mtime=0)


def assert_clean(data, said=""):
    np.testing.assert_array_equal(data.x, X, strict=True)
    assert data.labels.tolist() == LABELS
    assert said in data.said if said else not data.said


def prefixed(*cells):
    return "".join(f"{cell},{line}\n" for cell, line in zip(cells, CLEAN.split(), strict=True))


def with_vectors(spell):
    rows = (f'"{spell(row)}",{label}\n' for row, label in zip(X, LABELS, strict=True))
    return "vector,label\n" + "".join(rows)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", "\n,,\n", ",,\n")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32")),
        CLEAN.replace("label", " LABEL "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "\n" + CLEAN.rstrip(),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("-2.5", '"-2,5"'),
        CLEAN.replace("-2", "−2").replace(",NA", ', "NA"').replace("007", "007,,"),
        *(title + CLEAN for title in ("Export\n\n", "Export,,\n,,\n", '"Q1" rows; all, sorted\n')),
        prefixed("", 0, 1, 2),
        CLEAN.replace("5,6", "a,b,label\n5,6"),
        gzipped(CLEAN.encode("utf-16")),
    ],
)
def test_ordinary_variants_read_as_the_clean_file(tmp_path, content):
    data = read(tmp_path, content)
    assert_clean(data)
    assert data.feature_names == ("a", "b")


def test_a_title_is_skipped_when_no_column_is_named(tmp_path):
    content = "Rows, as exported\na;b\n1;-2,5\n0,3;4\n5;6\n"
    np.testing.assert_array_equal(read_unlabelled(tmp_path, content, 2), X)


def test_a_title_as_wide_as_the_header_is_skipped_unless_it_could_be_a_row(tmp_path):
    assert_clean(read(tmp_path, "made,by,us\n" + CLEAN, f"{LABELLED} --classes 007,NA,café"))
    with pytest.raises(Refused, match="line 1 looks like a row, but stands above the header"):
        read(tmp_path, "7,8,NA\n" + CLEAN)


@pytest.mark.parametrize(
    "spell",
    [
        str,
        repr,
        np.ndarray.tolist,
        lambda row: list(row),
        lambda row: str(row).replace(" ", "\n", 1),
        lambda row: "{{{},{}}}".format(*row),
        lambda row: "[{}; {}]".format(*row).replace(".", ","),
        lambda row: f"tensor({row.tolist()}, device='cuda:0')",
    ],
)
def test_a_vector_in_one_cell(tmp_path, spell):
    assert_clean(read(tmp_path, with_vectors(spell)))


@pytest.mark.parametrize("separator", [" ", ",", ";"])
def test_a_vector_without_brackets_is_found_if_long_and_can_be_named(tmp_path, separator):
    content = with_vectors(lambda row: separator.join(map(str, row)))
    assert_clean(read(tmp_path, content, "--label label --features vector"))
    content = with_vectors(lambda row: separator.join(map(str, np.tile(row, 4))))
    np.testing.assert_array_equal(read(tmp_path, content).x, np.tile(X, 4))


FORMATS = {
    "lists.parquet": parquet(v=X.tolist(), label=LABELS),
    "fixed.parquet": parquet(
        v=pa.FixedShapeTensorArray.from_numpy_ndarray(X), label=pa.array(LABELS).dictionary_encode()
    ),
    "nested.parquet": parquet(
        meta=[{"v": row} for row in X.tolist()], label=[label.encode() for label in LABELS]
    ),
    "columns.parquet": parquet(a=X[:, 0], b=["-2.5", "4", "6"], Label=LABELS),
    "lists.jsonl": jsonl(*({"v": v, "label": k} for v, k in zip(X.tolist(), LABELS, strict=True))),
    "columns.ndjson": '{"a": 1, "b": -2.5, "label": "007"}\r\n\r\n'
    + jsonl({"label": "NA", "b": 4, "a": 0.3}, {"a": "5", "b": 6, "label": "café"}),
    "data.npz": npz(X=X, label=LABELS, other=np.array([{}])),
    "odd.npz": saved(np.savez_compressed, x=np.asfortranarray(X, ">f4"), Label=np.c_[LABELS]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_reads_as_the_clean_file(tmp_path, name):
    content = write(tmp_path / name, FORMATS[name]).read_bytes()
    assert_clean(read(tmp_path, content, name=name))
    assert_clean(read(tmp_path, gzipped(content), name=f"{name}.gz"))
    assert_clean(read(tmp_path, content, name="no-suffix"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=write, args=(pipe, CLEAN), daemon=True).start()
    assert_clean(read_path(pipe))


@pytest.mark.parametrize("order", ["C", "F"])
def test_an_npy_file(tmp_path, order):
    content = saved(np.save, np.array(X, np.float64, order=order))
    np.testing.assert_array_equal(read_unlabelled(tmp_path, content, 2, name="x.npy"), X)


@pytest.mark.parametrize("suffix", ["npy", "safetensors"])
def test_an_array_of_several_batches_comes_in_order(tmp_path, suffix):
    x = np.arange(40_000, dtype=np.float32).reshape(-1, 2)
    tensors = safetensors.numpy.save({"A": np.arange(3), "X": x}, metadata={"by": "us"})
    content = saved(np.save, x) if suffix == "npy" else tensors
    np.testing.assert_array_equal(read_unlabelled(tmp_path, content, 2, name=f"x.{suffix}"), x)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
def test_a_safetensors_file(tmp_path, dtype):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save

    x = torch.asarray(X).to(getattr(torch, dtype))
    data = read(
        tmp_path, save({"embeddings": x, "label": torch.arange(3)}), name="data.safetensors"
    )
    np.testing.assert_array_equal(data.x, x.float(), strict=True)
    assert data.labels.tolist() == [0, 1, 2]


def test_json_labels_and_ids_stay_as_typed(tmp_path):
    content = (
        '{"v": [1], "label": 1e3, "who": "2024-01-01"}\n{"v": [1], "label": true, "who": 1.0e0}'
    )
    data = read(tmp_path, content, "--label label --group who", "data.jsonl")
    assert (data.labels.tolist(), data.groups.tolist()) == (
        ["1e3", "true"],
        ["2024-01-01", "1.0e0"],
    )


def test_the_index_of_a_data_frame_is_no_feature(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {"a": X[:, 0], "b": X[:, 1], "label": LABELS}, pd.Index([9, 2, 4], name="n")
    )
    assert_clean(read(tmp_path, frame.to_parquet(), name="data.parquet"))


def test_text_keeps_its_separators_quotes_and_line_breaks(tmp_path):
    content = 'text,label\n"one, ""two""\n\nthree; four",x\n,y\n5" nail,z\n'
    data = read(tmp_path, content, "--label label --text text")
    assert data.texts == ['one, "two"\n\nthree; four', "", '5" nail']


def test_features_are_found_by_name_or_left_out(tmp_path):
    content = "n,b,a,label\n7,2,1,x\n"
    assert read(tmp_path, content, "--label label --features a --features b").x.tolist() == [[1, 2]]
    assert read(tmp_path, content, "--label label --ignore N").x.tolist() == [[2, 1]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no rows"),
        ("label\nx\n", "no feature columns"),
        ("a,class\n1,x\n", "no column 'label'; it has 'a', 'class'"),
        ("a,a,label\n1,2,x\n", "2 columns called 'a'"),
        ("a,,label\n0,1,x\n", "column number 2 has values but no name"),
        ("0.5,1.5,label\n0,1,x\n", "starts with numbers"),
        ("a,label,\n1,x,2\n", "line 2: .* '2' stands in a column with no name"),
        (CLEAN + "7,x\n", "line 5: 2 cells.* column 'label' is missing"),
        (CLEAN + f"7,8,{'x' * 5000}\n", "line 5: column 'label' is over the limit"),
        ("a;label\n1,234;x\n", "line 2: column 'a' holds '1,234'"),
        ("a;label\n0,5;x\n1,5;x\n1.234;x\n", "line 4: column 'a' holds '1.234'.* thousands"),
        ('v,label\n"[1, 2]",x\n"[1]",x\n', "line 3: column 'v' holds 1 numbers"),
        ('v,label\n"[1, 2]",x\n[],x\n', "line 3: column 'v' is empty"),
        ('v,label\n"[1, 2]",x\n"[1, nan]",x\n', "line 3: column 'v' holds 'nan'.* position 1"),
        ("v,label\n[1 2 ... 9],x\n", "line 2: column 'v' .* shortened"),
        (gzipped(CLEAN.encode())[:-9], "cut short"),
        (CLEAN + "7,8,\n", "line 5: column 'label' is empty"),
        (CLEAN + '7,8,"x\n', "line 5: .* quotes"),
        (b"\x00\x81\x01", "not text"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_table_names_the_file_the_place_and_the_cause(tmp_path, content, cause):
    with pytest.raises(Refused, match=f"data.csv.*{cause}"):
        read(tmp_path, content)


def test_the_only_matrix_of_an_npz_file_is_its_rows(tmp_path):
    content = npz(vectors=np.eye(2, dtype=np.float16), label=np.array([b"a", b"b"]))
    data = read(tmp_path, content, name="data.NPZ")
    np.testing.assert_array_equal(data.x, np.eye(2, dtype=np.float32), strict=True)
    assert data.labels.tolist() == ["a", "b"]


def npy_declaring(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header) + bytes(16)


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(f"{name}.npy", content)
    return file.getvalue()


TENSORS = safetensors.numpy.save({"X": X, "label": np.arange(3)})
WIDE = np.zeros((1, limits.WIDTH + 1), np.int8)
BAD_FILES = [
    ("npz", npz(X=np.eye(2), label=[0, 1])[:100], "damaged"),
    ("npz", npz(X=np.eye(2), label=[0, 1]).replace(b"\xf0?", b"\xf1?"), "damaged"),
    ("npz", npz(X=np.eye(2), y=[0, 1]), "no array 'label'"),
    ("npz", npz(a=np.eye(2), b=np.eye(2), label=[0, 1]), "no array 'X'.*--features"),
    ("npz", npz(X=np.eye(2), label=[0]), "there are 2 rows"),
    ("npz", npz(X=np.ones(2), label=[0, 1]), "matrix"),
    ("npz", npz(X=[[1, np.nan]], label=[0]), "NaN in column 1"),
    ("npz", npz(X=np.eye(2), label=np.array([{}, {}])), "nothing is unpickled"),
    ("npz", npz(X=WIDE, label=[0]), "over the limit of 262,144"),
    ("npz", zipped(X=npy_declaring((10**12, 4)), label=saved(np.save, [0])), "damaged"),
    ("npz", zipped(X=b"junk", label=saved(np.save, [0])), "not a NumPy array"),
    ("npy", saved(np.save, X), "--labels"),
    ("safetensors", TENSORS[:-4], "damaged"),
    ("safetensors", b"\xff" * 8 + TENSORS[8:], "damaged"),
    ("safetensors", TENSORS.replace(b"shape", b"shapo"), "damaged"),
    ("parquet", FORMATS["lists.parquet"][:-9], "damaged"),
    ("parquet", parquet(v=[[1.0], None], label=["x", "y"]), "row 1: column 'v' is empty"),
    ("parquet", parquet(v=[[1.0], [None]], label=["x", "y"]), "row 1: .* empty, at position 0"),
    ("parquet", parquet(v=[[1.0], [1e300]], label=[0, 1]), "row 1: column 'v' holds '1e.300'"),
    ("parquet", parquet(v=[[1.0], [2.0]], label=[0, None]), "row 1: column 'label' is empty"),
    ("parquet", parquet(v=[[1.0]], label=[["x"]]), "column 'label' holds a list"),
    ("parquet", parquet(v=[[[1.0], [2.0]]], label=["x"]), "column 'v' holds list"),
    ("parquet", parquet(v=list(WIDE), label=["x"]), "over the limit of 262,144"),
    ("jsonl", jsonl({"v": [1], "label": "x"}) + '{"v": [1],}', "line 2: not JSON"),
    ("jsonl", jsonl({"v": [1], "label": "x"}, {"v": [1]}), "line 2: column 'label' is empty"),
    ("jsonl", jsonl({"v": [1], "label": "x"}, {"v": [[1], True], "label": "x"}), "line 2"),
    ("jsonl", "[" * 100_000, "nested too deeply"),
    ("json", json.dumps([{"v": [1], "label": "x"}]), "line 1: not a JSON object"),
    ("pkl", b"\x80\x04", "never opened"),
    ("xlsx", zipped(), "export the sheet as CSV"),
]


@pytest.mark.parametrize(("suffix", "content", "cause"), BAD_FILES, ids=[f[2] for f in BAD_FILES])
def test_a_bad_file_names_the_cause(tmp_path, suffix, content, cause):
    with pytest.raises(Refused, match=f"data.{suffix}.*({cause})"):
        read(tmp_path, content, name=f"data.{suffix}")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.csv", CLEAN + "1," * 200),
        ("data.csv", CLEAN + '1,2,"x\n' + "y\n" * 200),
        ("data.jsonl", " " * 400 + "{}"),
        ("data.parquet", parquet(v=[[1.0]], label=["x" * 400])),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(limits, "LINE", 300)
    with pytest.raises(Refused, match=r"(over the limit of|within) 300"):
        read(tmp_path, content, name=name)


@pytest.mark.parametrize("name", [*FORMATS, "data.csv", "data.safetensors"])
def test_a_damaged_byte_is_read_or_refused_but_never_a_crash(tmp_path, name):
    content = {"data.csv": CLEAN, "data.safetensors": TENSORS, **FORMATS}[name]
    content, rng = write(tmp_path / name, content).read_bytes(), np.random.default_rng(0)
    refusals = []
    for at in rng.integers(len(content), size=20):
        path = write(tmp_path / name, content[:at] + rng.bytes(1) + content[at + 1 :])
        try:
            read_path(path)
        except Refused as error:
            refusals.append(str(error))
    assert refusals
    assert [message for message in refusals if name not in message] == []


@pytest.mark.parametrize("pattern", [".", "*.csv*", "**/part-*"])
def test_shards_come_in_order_and_their_columns_by_name(tmp_path, pattern):
    write(tmp_path / "part-2.csv", "a,b,label\n1,-2.5,007\n")
    write(tmp_path / "part-3.csv", "a,b,label\n")
    write(tmp_path / "part-10.csv.gz", gzipped("label;B;a\nNA;4;0,3\ncafé;6;5".encode()))
    for other in ("_SUCCESS", ".part-2.csv.crc", "README.md", "info.json", "_temporary/0.csv"):
        write(tmp_path / other, "junk")
    assert_clean(read_path(tmp_path / pattern))


def test_a_partitions_folder_is_a_column_but_never_a_feature(tmp_path):
    table = pa.table({"a": X[:, 0], "b": X[:, 1], "label": LABELS, "year": [2024] * 3})
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "label"])
    assert_clean(read_path(tmp_path))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"README.md": ""}, "no data file"),
        ({"a.csv": CLEAN, "b.csv": "0.5,1,NA\n"}, "b.csv has no column .* with a header"),
        ({"a.csv": CLEAN, "b.jsonl": ""}, "mixes formats"),
        ({"part-0.csv": CLEAN, "part-1.csv.bz2": "BZh"}, "mixes formats"),
        ({"a.csv": CLEAN, "a.csv.gz": gzipped(CLEAN.encode())}, "the same shard"),
        ({"a.csv": CLEAN, "b.csv": CLEAN.replace("b,", "c,")}, "feature columns: 'b', 'c'"),
        ({"a.npz": npz(X=X, label=LABELS), "b.npz": npz(X=X[:, :1], label=LABELS)}, "width 1"),
        ({"a.npz": npz(X=X, label=LABELS), "b.npz": npz(X=X, label=[1, 2, 3])}, "are numbers"),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(tmp_path, files, cause):
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(Refused, match=cause):
        read_path(tmp_path)


@pytest.mark.parametrize("name", ["Index", "Unnamed: 0", "#"])
def test_a_column_of_row_numbers_is_left_out(tmp_path, name):
    assert_clean(read(tmp_path, prefixed(name, 7, 8, 9)), f"for their names: {name!r}")


def test_a_model_of_vectors_leaves_out_numbers_beside_them(tmp_path):
    content = parquet(v=X.tolist(), year=[1, 2, 3])
    np.testing.assert_array_equal(read_unlabelled(tmp_path, content, 2, name="a.parquet"), X)
    with pytest.raises(Refused, match="'v', 'w'; name the vector with --features"):
        read_unlabelled(tmp_path, "v,w\n[1 2],[1 2]\n", 2)


@pytest.mark.parametrize("cell", ["", "nan", "inf", "1e99", "1,234", "1_0", "word"])
def test_a_model_of_vectors_takes_only_finite_numbers(tmp_path, cell):
    with pytest.raises(Refused, match=f"line 3: column 'b' holds '{cell}'"):
        read_unlabelled(tmp_path, f'a,b\n0.5,1\n7,"{cell}"\n', 2)


@pytest.mark.parametrize("name", ["id", "userId", "patient", "it's my $id id", "-x id"])
def test_the_advice_for_a_column_named_like_an_id_can_be_pasted_into_a_shell(tmp_path, name):
    assert_clean(read(tmp_path, prefixed(name, 7, 8, 9)), "left out of the features")
    content = prefixed(name, 7, 8, "07")
    with pytest.raises(Refused, match="is named like an id") as refusal:
        read(tmp_path, content)
    for flag in re.search("pass (.*) if it says.* or else (.*), or", str(refusal.value)).groups():
        assert_clean(read(tmp_path, content, f"{LABELLED} {flag}"))


@pytest.mark.parametrize(
    ("content", "flag"),
    [
        (CLEAN.encode("cp1252"), "--encoding cp1252"),
        (CLEAN.encode("utf-16-le"), "--encoding utf-16-le"),
        ("Year,2024,draft\n" + CLEAN, "--header-line 2"),
        (CLEAN.replace(",", "^"), "--separator ^"),
    ],
)
def test_a_file_that_needs_a_flag_names_it(tmp_path, content, flag):
    with pytest.raises(Refused, match=flag.split()[0]):
        read(tmp_path, content)
    assert_clean(read(tmp_path, content, f"{LABELLED} {flag}"))


def test_a_comma_that_may_mark_thousands_needs_a_flag(tmp_path):
    with pytest.raises(Refused, match="--decimal-comma"):
        read(tmp_path, content := "a;label\n1,250;x\n")
    assert read(tmp_path, content, f"{LABELLED} --decimal-comma").x.tolist() == [[1.25]]


@pytest.mark.parametrize("text", ['says "no", twice', 'a 5"', '5", x', 'C:\\ "d\\'])
def test_sparks_escaped_quotes_need_their_flag(tmp_path, text):
    cell = text.replace("\\", "\\\\").replace('"', '\\"')
    content = f'text,label\n"{cell}",x\nplain\\\\,y\n'
    with pytest.raises(Refused, match=r"line 2: .*--backslash-quotes"):
        read(tmp_path, content, f"{LABELLED} --text text")
    data = read(tmp_path, content, f"{LABELLED} --text text --backslash-quotes")
    assert data.texts == [text, "plain\\\\"]


SPARK = [
    {"type": 0, "size": 3, "indices": [0, 2], "values": [1.5, 2.0]},
    {"type": 1, "values": [4.0, 5.0, 6.0]},
    {"type": 0, "size": 3, "indices": [], "values": []},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.parquet", parquet(v=SPARK, label=LABELS)),
        ("a.json", jsonl(*({"v": v, "label": "x"} for v in SPARK))),
        ("a.csv", 'v,label\n"(3,[0,2],[1.5,2.0])",x\n"[4.0,5.0,6.0]",x\n"(3,[],[])",x\n'),
    ],
    ids=["parquet", "json", "csv"],
)
def test_sparks_sparse_and_dense_vectors(tmp_path, name, content):
    x = scipy.sparse.csr_array(read(tmp_path, content, name=name).x).toarray()
    assert x.tolist() == [[1.5, 0, 2], [4, 5, 6], [0, 0, 0]]


@pytest.mark.parametrize("cell", ["(3,[0,3],[1,2])", "(3,[0],[1,2])", "{1:0.5,3:2}/3"])
def test_a_sparse_vector_that_cannot_be_read_is_refused(tmp_path, cell):
    with pytest.raises(Refused, match=r"line 2: .* sparse vector"):
        read(tmp_path, f'v,label\n"{cell}",x\n', f"{LABELLED} --features v")


@pytest.mark.parametrize("pattern", ["t", "t/*.parquet", "t/train-00000-of-00001.parquet"])
def test_a_delta_table_is_refused_however_it_is_named(tmp_path, pattern):
    write(tmp_path / "t/train-00000-of-00001.parquet", FORMATS["columns.parquet"])
    write(tmp_path / "t/_delta_log/0.json", "{}")
    with pytest.raises(Refused, match="is a Delta table"):
        read_path(tmp_path / pattern)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["data-00000-of-00001.arrow", "state.json", "dataset_info.json"], "to_parquet"),
        (["train-00000-of-00001.parquet", "test-00000-of-00001.parquet"], "'test', 'train'"),
    ],
)
def test_a_hugging_face_folder_that_is_not_one_table_is_refused(tmp_path, names, cause):
    for name in names:
        write(tmp_path / name, "{}")
    with pytest.raises(Refused, match=cause):
        read_path(tmp_path)


@pytest.mark.parametrize(
    ("classes", "labels"),
    [("neg,pos", ["pos", "neg"]), ("from_labels", ["pos", "neg"]), ("0,1", [0, 1])],
)
def test_hugging_faces_class_labels_have_their_names(tmp_path, classes, labels):
    features = {"label": {"names": ["pos", "neg"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"v": [[1.0], [2.0]], "label": [0, 1]}, metadata=metadata)
    pq.write_table(table, path := tmp_path / "a.parquet")
    assert read_path(path, f"{LABELLED} --classes {classes}").labels.tolist() == labels


@pytest.mark.parametrize(("suffix", "content"), [("csv", "a,b\n1,2\n"), ("json", '{"a":1,"b":2}')])
def test_a_partition_of_text_files_is_a_column(tmp_path, suffix, content):
    write(tmp_path / f"t/label=x%3Ay/part-0.{suffix}", content)
    write(tmp_path / f"t/label=z/part-0.{suffix}", "")
    data = read_path(tmp_path / "t")
    assert (data.x.tolist(), data.labels.tolist()) == ([[1, 2]], ["x:y"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.txt", "label\nx\ny, z\n"),
        ("c.csv", 'Classes\n"x",\n"y, z",\n'),
        ("c.csv", 'sep=;\nOurs\n""\nlabel\nx\ny, z\n'),
        ("c.csv", "Our classes\n\nn;label\n0;x\n1;y, z\n"),
    ],
)
def test_a_class_lists_header_is_no_class(tmp_path, name, content):
    data = write(tmp_path / "data.csv", 'a,label\n0.5,x\n0.7,"y, z"\n')
    flags = f"{LABELLED} --epsilon 1 --method adam --steps 1 --classes".split()
    command("train", data, *flags, write(tmp_path / name, content), "-o", tmp_path / "m")
    assert refimpl.load(tmp_path / "m").classes_.tolist() == ["x", "y, z"]


def test_an_empty_text_alone_in_its_row_is_a_row(tmp_path):
    flags = f"--text text --labels {write(tmp_path / 'y.txt', 'a' + 2 * (chr(10) + 'b'))}"
    assert read(tmp_path, 'text\none\n""\n\ntwo\n', flags).texts == ["one", "", "two"]
    with pytest.raises(Refused, match="line 1 looks like a row"):
        read(tmp_path, "one\ntext\ntwo\n", flags)


def test_rows_that_run_over_lines_are_whole_wherever_a_read_ends(tmp_path):
    texts = [f"{i}\n" + "word " * 40 + "\nend" if i < 4000 else f"t{i}" for i in range(9000)]
    content = "text,label\n" + "".join(f'"{text:<200}",x\n' for text in texts)
    assert read(tmp_path, content, f"{LABELLED} --text text").texts == texts
    with pytest.raises(Refused, match="line 17002: column 'label' is empty"):
        read(tmp_path, content + "last,\n", f"{LABELLED} --text text")


def test_keys_that_differ_from_record_to_record_cost_linear_time(tmp_path):
    records = ({"v": [1, 2], "label": "x", "meta": {f"k{i}": "paid"}} for i in range(8000))
    content = jsonl(*records)
    start = time.process_time()
    assert len(read(tmp_path, content, f"{LABELLED} --features v", "a.jsonl").x) == 8000
    with pytest.raises(Refused, match="most records lack most of the keys"):
        read(tmp_path, content, name="a.jsonl")
    assert time.process_time() - start < 4  # 64 million cells would take far longer


@pytest.mark.parametrize("note", ['"n"', '"n, m"', ' "n"', '5" nail', '"n\nm"'])
def test_rows_of_numbers_with_quoted_labels_as_r_writes_them(tmp_path, note):
    rows = f'"1",0.5,"{"n" * 1000}","x"\n' * 600
    data = read(
        tmp_path, f'"","a","n","label"\n{rows}"2",1e-04,{note},"y"\n', f"{LABELLED} --ignore n"
    )
    assert data.x.ravel().tolist() == np.float32([0.5] * 600 + [1e-4]).tolist()
    assert data.labels.tolist() == ["x"] * 600 + ["y"]


@pytest.mark.parametrize("flags", ["", "--features v"])
def test_one_record_of_many_keys_costs_linear_time(tmp_path, flags):
    # All of these are one name but for their spacing.
    keys = (f"k{i:014b}k".replace("0", "_").replace("1", " ") for i in range(2**14))
    first = {"v": [1, 2], "label": "x"} if flags else {"label": "x"}
    content = jsonl(first | dict.fromkeys(keys, 1), *[first] * 8000)
    start = time.process_time()
    with contextlib.nullcontext() if flags else pytest.raises(Refused, match="lack most of the"):
        read(tmp_path, content, f"{LABELLED} {flags}", "a.jsonl")
    assert time.process_time() - start < 4


def test_a_long_cell_is_read_whatever_the_csv_modules_limit(tmp_path):
    text = "word\n" * 40_000 + "end"
    before = csv.field_size_limit()
    assert read(tmp_path, f'text,label\n"{text}",x\n', f"{LABELLED} --text text").texts == [text]
    assert csv.field_size_limit() == before


def test_a_header_of_fractions_is_taken_when_its_line_is_named(tmp_path):
    assert_clean(read(tmp_path, CLEAN.replace("a,b", "0.5,1.5"), f"{LABELLED} --header-line 1"))


def test_the_largest_float32_is_a_number(tmp_path):
    assert read(tmp_path, "a,label\n3.4028235e38,x\n").x == np.finfo(np.float32).max


def test_a_large_group_of_many_columns_goes_through_scratch_space(tmp_path, monkeypatch):
    monkeypatch.setattr("refimpl.io.parquet._LARGE_GROUP", 0)  # in place of a file of 128 MB
    columns = {f"e.{j}": X[:, j % 2] + j + 0.5 for j in range(130)}
    content = parquet(label=pa.array(LABELS).dictionary_encode(), **columns)
    data = read(tmp_path, content, name="wide.parquet")
    np.testing.assert_array_equal(data.x.T, list(columns.values()))
    assert data.labels.tolist() == LABELS
    with pytest.raises(Refused, match="scratch"):
        read(tmp_path, content, f"{LABELLED} --scratch {tmp_path / 'missing'}", "wide.parquet")


def test_a_file_that_changes_as_it_is_read_is_an_error(tmp_path, monkeypatch):
    def fit(model, batches, **_):
        write(path, CLEAN * 2)
        list(batches())

    monkeypatch.setattr(refimpl.PrivateClassifier, "fit", fit)
    path, flags = (
        write(tmp_path / "a.csv", CLEAN),
        ["--classes", "from_labels", "--epsilon", "1", "-o"],
    )
    with pytest.raises(Refused, match="changed while"):
        command("train", path, *LABELLED.split(), *flags, tmp_path / "m")
