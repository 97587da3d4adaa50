import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import refimpl
from refimpl.cli import main
from refimpl.io import text_codebook

PUBLIC = {
    "card": "=card(1)",
    "fee": 'a fee, "twice";\nagain',
    "rate": "\x1b[2Jrate é",
    "text": "text",
}
SEND = "send book --epsilon 40 --text mine.txt"


def embed(texts):
    return np.float32([[text.count(word) + 0.1 for word in PUBLIC] for text in texts])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text_codebook, "Embedder", lambda name, **_: embed)
    with open("public.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("topic", "text"), *PUBLIC.items()])
    Path("mine.txt").write_text("my card\nmy fee\nthis fee\nmy rate\nsome text\n")

    def run(line, status=0):
        assert main(["encoder", *line.split()]) == status
        return capsys.readouterr()

    run.built = run("codebook --text public.csv --label topic --epsilon 30 -o book")
    return run


def test_building_shows_each_text_as_it_is_sent(run):
    sent = run(SEND).out.splitlines()
    assert sent == [
        "=card(1)",
        *[json.dumps(PUBLIC["fee"])] * 2,
        json.dumps(PUBLIC["rate"]),
        "text",
    ]
    assert all(f"\t{line}\n" in run.built.out for line in sent)
    assert "must hold nothing private" in run.built.out
    listed = json.loads(run("codebook --text public.csv --epsilon 30 -o book --json").out)
    assert sorted(listed["texts"]) == sorted(PUBLIC.values())


def test_each_line_gives_one_output_and_the_cost_is_added_up(run):
    Path("mine.txt").write_text("my card\n\n  \nfee\u2028fee\n" + "rate " * 10**5, encoding="utf-8")
    result = run("send book --epsilon 2 --text mine.txt")
    assert len(result.out.splitlines()) == 5
    assert "these 5 cost 10 if one person wrote them" in result.err
    Path("mine.csv").write_text("id,text\n1,card\n2,\n")
    assert len(run("send book --epsilon 2 --text mine.csv").out.splitlines()) == 2
    assert run("send book --epsilon 40 --message card").out == "=card(1)\n"


@pytest.mark.parametrize("command", ["send book --text", "estimate book --received"])
def test_epsilon_is_never_taken_from_the_codebook(run, command, capsys):
    with pytest.raises(SystemExit):
        run(f"{command} mine.txt")
    assert "required: --epsilon" in capsys.readouterr().err


def test_the_clients_epsilon_is_the_one_that_is_used(run):
    Path("mine.txt").write_text("card\n" * 2000)
    run("send book --epsilon 1 --text mine.txt --seed 0 -o sent.txt")
    kept = Path("sent.txt").read_text().splitlines().count("=card(1)") / 2000
    assert kept == pytest.approx(np.e / (np.e + 3), abs=0.04)
    report = run("estimate book --received sent.txt --epsilon 1 --confidence 0.999 --json")
    card = json.loads(report.out)["shares"][0]
    assert card["class"] == "card"
    assert 0.8 < card["low"] < 1 < card["high"] < 1.2


@pytest.mark.parametrize(
    ("name", "sending", "counting"),
    [
        *((name, "", "") for name in ("txt", "csv", "tsv", "csv.gz", "json", "jsonl", "parquet")),
        *((name, "--vectors", "--numbers") for name in ("csv", "json", "jsonl", "parquet")),
        ("npy", "--vectors", ""),
    ],
)
def test_the_host_reads_back_every_kind_of_file(run, name, sending, counting):
    run(f"{SEND} -o sent.{name} {sending}")
    command = f"estimate book --received sent.{name} --epsilon 40 {counting}"
    shares = json.loads(run(f"{command} --json").out)["shares"]
    assert [row["value"] for row in shares] == pytest.approx([0.2, 0.4, 0.2, 0.2])
    assert run(command).out.splitlines()[-4].split()[::7] == ["40.00%", "fee"]


def test_texts_stay_text_in_csv_and_vectors_are_the_codewords(run):
    run(f"{SEND} -o sent.csv")
    with open("sent.csv", newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    assert texts == ["'=card(1)", PUBLIC["fee"], PUBLIC["fee"], PUBLIC["rate"], "text"]
    vectors = list(map(json.loads, run(f"{SEND} --vectors").out.splitlines()))
    assert (vectors == refimpl.load("book").codewords_[[0, 1, 1, 2, 3]]).all()


def test_another_embedder_must_be_named_by_the_client(run):
    run("codebook --text public.csv --epsilon 30 -o book --embedder theirs")
    assert "pass it yourself with --embedder" in run(SEND, status=1).err
    assert len(run(f"{SEND} --embedder theirs").out.splitlines()) == 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{SEND} -o mine.txt", "one of the inputs"),
        (f"{SEND} -o sent.npy", "cannot write sent.npy"),
        (f"{SEND} -o sent.csv --json", "name a .json file"),
        ("send book --text mine.txt --epsilon inf", "epsilon must be positive and finite"),
        ("send book --text empty.txt --epsilon 1 -o sent.csv", "no text to send"),
        ("send public.csv --text mine.txt --epsilon 1", "not a safetensors file"),
        ("codebook --text public.csv --epsilon 1 -o public.csv", "one of the inputs"),
        ("estimate book --received mine.txt --epsilon 1", "'my card', is not a codeword"),
        ("estimate book --received mine.txt --epsilon 1 --numbers", "is not a codeword"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(run, line, message):
    Path("empty.txt").touch()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = run(line, status=1)
    assert (message in result.err, result.out) == (True, "")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("text", ['""', '" "', "", "\xa0", "text", '{"error": 402} again'])
def test_no_text_changes_the_number_of_outputs(run, text):
    Path("mine.txt").write_text(f"{text}\n\nfee\n", encoding="utf-8")
    Path("mine.csv").write_text(f"text\ncard\n{text}\nfee\n", encoding="utf-8")
    for name in ("mine.txt", "mine.csv"):
        sent = run(f"send book --epsilon 40 --text {name}").out.splitlines()
        assert (len(sent), sent[-1]) == (3, json.dumps(PUBLIC["fee"]))


def test_a_row_of_empty_cells_is_sent_too(run):
    Path("mine.csv").write_text("note,text\n,card\n,\n,fee\n")
    assert len(run("send book --epsilon 40 --text mine.csv").out.splitlines()) == 3


def test_estimates_refuse_what_would_bias_them(run):
    Path("inbox").mkdir()
    run(f"{SEND} -o inbox/a.json")
    assert "sent at epsilon 40" in run("estimate book --received inbox --epsilon 1", 1).err
    run(f"{SEND} -o inbox/b.csv")
    assert "mixes formats" in run("estimate book --received inbox --epsilon 40", 1).err
    run(f"{SEND} --vectors -o vectors.csv")
    assert "no column 'text'" in run("estimate book --received vectors.csv --epsilon 40", 1).err


@pytest.mark.parametrize("name", ["txt", "csv", "tsv", "json", "jsonl", "parquet"])
def test_python_writes_and_reads_the_same_files(run, name):
    public = ["card\r\nlost", "a\rfee", "rate\u202e\U000e0041"]
    codebook = refimpl.TextCodebook(40.0, 3, embedder=embed).fit(public)
    refimpl.write_sent(f"sent.{name}", codebook, ["my rate", "my card", "my fee"])
    received = refimpl.read_sent(f"sent.{name}", codebook, 40.0)
    assert [codebook.texts_[n] for n in received] == [public[i] for i in (2, 0, 1)]
    assert name != "txt" or Path("sent.txt").read_bytes().isascii()  # so no word is hidden


def test_a_file_in_another_encoding_takes_the_flag_that_its_error_names(run):
    Path("mine.txt").write_text("ma carte é card\n", encoding="cp1252")
    assert "--encoding" in run(SEND, status=1).err
    assert run(f"{SEND} --encoding cp1252").out == "=card(1)\n"


TEXTS = ["a card", "", "the fee"]
CORPORA = {
    "a.parquet": lambda path: pq.write_table(pa.table({"text": ["a card", None, "the fee"]}), path),
    "a.jsonl": lambda path: path.write_text('{"text": "a card"}\n{}\n{"text": "the fee"}\n'),
    "a.tsv": lambda path: path.write_text("id\ttext\n1\ta card\n2\t\n3\tthe fee\n"),
    "a.npz": lambda path: np.savez(path, text=TEXTS),
    "a.txt.gz": lambda path: path.write_bytes(gzip.compress("\n".join(TEXTS).encode())),
    "a.txt": lambda path: path.write_text(" a card\r\n\r\nthe fee", "utf-16", newline=""),
}


@pytest.mark.parametrize("name", CORPORA)
def test_a_corpus_in_any_format_is_read_and_only_sending_counts_its_empty_texts(run, name):
    Path("corpus").mkdir()
    CORPORA[name](Path("corpus", name))
    built = json.loads(run("codebook --text corpus --epsilon 30 -o two --json").out)
    assert sorted(built["texts"]) == ["a card", "the fee"]
    assert run("send two --epsilon 40 --text corpus").out.splitlines()[::2] == TEXTS[::2]


def test_a_codebook_of_vectors_cannot_send_texts(tmp_path):
    with pytest.raises(TypeError, match="need a TextCodebook"):
        refimpl.write_sent(tmp_path / "sent", refimpl.CodebookNoise(1.0).fit(np.eye(2)), ["card"])
