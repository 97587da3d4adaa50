import copy
import json
import pickle
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import refimpl
from refimpl import CodebookNoise, TextCodebook, container
from refimpl.io import text_codebook

SAMPLE = Path(__file__).parent.parent / "samples/codebook_v2.safetensors"
PUBLIC = ["a new card", "card lost", "the fee", "a fee, a fee", "my rate", "rate rate card"]


def embed(texts):
    return np.array([[text.count(word) for word in ("card", "fee", "rate")] for text in texts])


@pytest.fixture(scope="module")
def public(blobs):
    return blobs(rows=400, width=16, classes=8, noise=0.3)


@pytest.fixture
def saved(tmp_path):
    TextCodebook(30.0, embedder=embed).fit(PUBLIC).save(path := tmp_path / "codebook")
    return path


def rewrite(path, **parts):
    contents = container.read(path)
    config = contents.sections["config"] | parts.pop("config", {})
    changed = replace(contents, tensors=contents.tensors | parts, sections={"config": config})
    container.write(path, changed)


def test_the_size_grows_with_epsilon_and_k_as_the_client_lowers_it(public):
    sizes = [len(CodebookNoise(epsilon).fit(public[0]).codewords_) for epsilon in (0.5, 5, 30)]
    assert sizes[0] < sizes[1] == 8 < sizes[2]
    noise = CodebookNoise(30.0, size=64).fit(public[0])
    assert (len(noise.codewords_), noise.n_nearest) == (64, 1)
    noise.epsilon = 3
    assert noise.n_nearest > 4


def test_the_codebook_depends_on_neither_the_seed_nor_the_library(public, library):
    first = CodebookNoise(5.0, 8, seed=1).fit(public[0])
    assert (
        CodebookNoise(5.0, 8).fit(library.array(public[0])).codewords_ == first.codewords_
    ).all()


def test_codewords_keep_the_scale_of_their_rows(public):
    x = 1000 * public[0]
    sent = CodebookNoise(30.0, size=8).fit(x)(x)
    assert np.linalg.norm(sent - x) < 0.35 * np.linalg.norm(x)


@pytest.mark.parametrize("classes", [2, 4])
def test_with_labels_a_classifier_chooses_where_distance_would_fail(classes):
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=1200)
    x = np.c_[np.eye(classes)[y], 2 * rng.normal(size=(1200, 4))]
    x[:, 0] += 2 * x[:, -1]
    names = np.array(list("abcd"))[y]
    noise = CodebookNoise(20.0, seed=0).fit(x[:800], names[:800])
    by_distance = (x[800:] @ noise.codewords_.T).argmax(axis=1)
    assert np.mean(by_distance == y[800:]) < 0.8
    assert np.mean(noise.classes_[noise.choose(x[800:])] == names[800:]) > 0.97


def test_repeated_and_zero_rows_give_no_codewords():
    x = np.array([[1, 0], [1, -0.0], [2, 0], [0, 0], [0, 1e-30], [3e30, 3e30]] * 5)
    codewords = CodebookNoise(30.0, size=100).fit(x).codewords_
    assert sorted(np.sign(codewords).tolist()) == [[0, 1], [1, 0], [1, 1]]


def test_rows_that_are_nearly_alike_still_fill_every_cell():
    x = 1 + 1e-6 * np.random.default_rng(0).normal(size=(60, 4))
    assert len(CodebookNoise(8.0, size=25).fit(x).codewords_) == 25


@pytest.mark.parametrize(
    ("arguments", "size", "message"),
    [
        (([[1, 1], [2, 2], [0, 0]],), None, "two public rows that differ"),
        (([[1, 0], [np.nan, 1]],), None, "row 1 of X_public has a NaN"),
        (([1, 0],), None, "must be a matrix"),
        ((["a", "b"],), None, "use refimpl.TextCodebook"),
        ((np.eye(3), [0, 1]), None, "one label for each public row"),
        ((np.eye(3), [0, 0, 0]), None, "two classes or more"),
        ((np.eye(3), [0, 1, 2]), 2, "each of the 3 classes needs a codeword"),
        ((np.diag([1, 1, 0]), [0, 1, 2]), None, "class 2 is zero"),
        ((np.eye(3),), 1, "size must be at least 2"),
    ],
)
def test_bad_public_rows_are_refused(arguments, size, message):
    with pytest.raises((ValueError, TypeError), match=message):
        CodebookNoise(1.0, size).fit(*arguments)


@pytest.mark.parametrize("epsilon", [0, -1, np.nan, np.inf, "8", True, None])
def test_a_bad_epsilon_is_refused_when_it_is_assigned_too(epsilon):
    noise = CodebookNoise(1.0).fit(np.eye(3))
    noise.epsilon = epsilon
    for send in (noise, noise.choose):
        with pytest.raises((ValueError, TypeError), match="epsilon"):
            send(np.ones(3))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1, 1, 1], [1, np.inf, 0]], "row 1 of input has an inf"),
        ([[1, 1]], "width 3"),
        (1, "width"),
    ],
)
def test_a_row_that_is_not_finite_or_of_another_width_is_refused(library, rows, message):
    noise = CodebookNoise(1.0).fit(np.eye(3))
    for send in (noise, noise.choose):
        with pytest.raises(ValueError, match=message):
            send(library.array(rows))


@pytest.mark.thorough(shape=[(0, 3), (3,)])
@pytest.mark.parametrize("shape", [(3,), (0, 3), (2, 0, 3), (350_000, 3)])  # two blocks
def test_any_leading_shape_is_kept(library, shape):
    noise, x = CodebookNoise(40.0).fit(np.eye(3)), np.random.default_rng(0).normal(size=shape)
    assert np.array_equal(library.host(noise(library.array(x))), np.eye(3)[x.argmax(axis=-1)])
    numbers = noise.choose(library.array(x))
    assert (numbers.shape, numbers.dtype) == (shape[:-1], library.xp.asarray(0).dtype)


def test_the_output_shows_nothing_of_the_inputs_bits_or_layout():
    noise, most = CodebookNoise(1.0, 3).fit(np.eye(3, dtype="float32")), np.finfo("float32").max
    x = np.asfortranarray(np.float32([[-0.0, -0.0, -0.0], [most, most, -most], [1e-45, 0, 0]]))
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        sent = noise(x)
    assert sent.flags.c_contiguous
    assert {row.tobytes() for row in sent} <= {row.tobytes() for row in noise.codewords_}
    sent[:] = 7
    assert noise(x).max() == 1


def test_the_post_processor_sees_the_codewords_alone():
    seen, x = [], np.random.default_rng(0).normal(size=(5, 3))
    noise = CodebookNoise(1.0, 3, post_processor=lambda *given: seen.append(given) or 2 * given[0])
    sent = noise.fit(np.eye(3))(x)
    ((codewords, mask),) = seen
    assert mask is None
    assert np.isin(codewords, [0, 1]).all()
    assert (sent == 2 * codewords).all()
    noise.post_processor = refimpl.PrivacyEncoder(3, 8)
    assert np.isin(noise(x), [0, 1]).all()
    noise.post_processor = lambda codewords, mask: codewords[:1]
    with pytest.raises(ValueError, match="post-processor turned"):
        noise(x)


def test_each_call_and_each_copy_draws_afresh():
    noise, x = CodebookNoise(0.5).fit(np.eye(3)), np.ones((200, 3))
    senders = [noise, noise, copy.deepcopy(noise), pickle.loads(pickle.dumps(noise))]
    assert len({each(x).tobytes() for each in senders}) == 4


def test_a_file_holds_no_seed_and_gives_no_epsilon(public, tmp_path):
    x, y = public
    CodebookNoise(30.0, seed=1234567).fit(x, y).save(path := tmp_path / "codebook")
    assert b"1234567" not in path.read_bytes()
    rewrite(path, config={"epsilon": 50.0, "seed": 0, "k": 8, "built_for": 1e9})
    for loaded in (refimpl.load(path), CodebookNoise.load(path)):
        with pytest.raises(ValueError, match="epsilon is not set"):
            loaded(x)
    first, second = (CodebookNoise.load(path, 1.0) for _ in range(2))
    assert first.near_probability == pytest.approx(np.e / (np.e + 7))
    assert (first.choose(x) != second.choose(x)).any()
    expected = CodebookNoise(2.0, seed=1).fit(x, y)(x)
    assert (CodebookNoise.load(path, 2.0, seed=1)(x) == expected).all()


def as_tensor(value):
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


@pytest.mark.parametrize(
    "parts",
    [
        {"codewords": np.full((4, 3), np.nan, "float32")},
        {"codewords": np.ones((1, 3), "float32")},
        {"codewords": np.ones(3, "float32")},
        {"directions": np.full((4, 3), np.inf, "float32")},
        {"directions": np.ones((5, 3), "float32")},
        {"directions": np.full((4, 3), 1e300)},
        {"similarity_by_rank": np.full(4, 1e308)},
        {"similarity_by_rank": np.ones(9)},
        {"texts": as_tensor(["a", "b"])},
        {"texts": as_tensor("abcd")},
        {"texts": as_tensor(["a", "b", "c", "\ud800"])},
        {"texts": np.frombuffer(b"[" * 100_000, np.uint8)},
        {"config": {"classes": [[1], 2, 3, 4]}},
        {"config": {"classes": [1]}},
        {"config": {"classes": "abcd"}},
        {"config": {"embedder": ["a"]}},
        {"config": {"built_for": 10**400}},
    ],
)
def test_a_malformed_file_is_refused_when_it_is_opened(saved, parts):
    assert len(refimpl.load(saved).codewords_) == 4
    rewrite(saved, **parts)
    with pytest.raises(ValueError, match="not a valid CodebookNoise file"):
        refimpl.load(saved)


def test_the_sample_file_opens():
    codebook = refimpl.load(SAMPLE)
    codebook.epsilon, codebook.embedder = 40.0, embed
    assert codebook.send(["fee?", "card?", "rate?"]) == ["a fee, a fee", "a new card", "my rate"]
    codebook.epsilon = 0.1
    assert (codebook.built_for_, codebook.n_nearest) == (30.0, 2)


def test_a_text_is_sent_as_a_public_text_or_as_that_texts_vector():
    codebook = TextCodebook(30.0, 3, embedder=embed).fit(PUBLIC)
    assert set(codebook.texts_) < set(PUBLIC)
    assert (codebook.codewords_ == embed(codebook.texts_)).all()
    private = ["my fee", "card " * 10**5, "rate\nrate"]
    assert (embed(codebook.send(private)) == codebook(private)).all()
    assert embed(codebook.send(private)).argmax(axis=1).tolist() == [1, 0, 2]
    assert codebook.send(embed(private)) == codebook.send(private)
    assert codebook.send("my fee") == codebook.send(private)[0]
    assert codebook.send([]) == []


def test_a_repeated_public_text_is_one_codeword_even_if_its_rows_differ():
    codebook = TextCodebook(30.0, embedder=embed).fit(["a", "b", "a"], embeddings=np.eye(3))
    assert sorted(codebook.texts_) == ["a", "b"]


def test_no_text_is_refused_or_changes_the_dtype():
    def brittle(texts):
        "".join(texts).encode()
        return (
            embed(texts) / np.array([[len(text)] for text in texts])
            if "" in texts
            else embed(texts)
        )

    codebook = TextCodebook(1.0, embedder=brittle).fit(PUBLIC)
    with np.errstate(invalid="ignore"):
        assert set(codebook.send(["", " ", "\ud800", "\0"])) <= set(PUBLIC)
        assert codebook([""]).dtype == codebook(["card"]).dtype == np.float32


@pytest.mark.parametrize("named", [None, "./shipped-by-the-host"])
def test_a_file_cannot_choose_the_embedder(saved, named, monkeypatch):
    loaded = []
    monkeypatch.setattr(text_codebook, "Embedder", lambda name, **_: loaded.append(name) or embed)
    rewrite(saved, config={"embedder": named})
    with pytest.raises(ValueError, match="cannot choose the model"):
        TextCodebook.load(saved, 1.0).send(["card"])
    TextCodebook.load(saved, 1.0, embedder="mine").send(["card"])
    assert loaded == ["mine"]


@pytest.mark.parametrize("other", [lambda texts: -embed(texts), lambda texts: embed(texts)[:, :2]])
def test_another_embedder_is_noticed(saved, other):
    with pytest.raises(ValueError, match="does not give the codebook's vectors"):
        TextCodebook.load(saved, 1.0, embedder=other).send(["card"])


def test_the_host_counts_numbers_vectors_and_texts_alike():
    codebook = TextCodebook(2.0, embedder=embed).fit(PUBLIC, list("ccffrr"))
    numbers = codebook.choose(PUBLIC * 20)
    texts, vectors = [codebook.texts_[n] for n in numbers], codebook.codewords_[numbers]
    expected = codebook.estimate_shares(numbers, 2.0)
    assert expected.names.tolist() == list("cfr")
    assert expected.value.sum() == pytest.approx(1)
    for received in (texts, np.array(texts), iter(texts), vectors, vectors.tolist()):
        assert (codebook.estimate_shares(received, 2.0).value == expected.value).all()


@pytest.mark.parametrize(
    ("received", "epsilon", "message"),
    [
        ([], 1, "nothing was received"),
        ([0, -1], 1, "from 0 to 2"),
        ([0.0, 1.0], 1, "integers, texts, or vectors of width 3"),
        ([[0.9, 0.0, 0.0]], 1, "item 0 is not a codeword"),
        ([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]], 1, "item 1 matches several"),
        (["a"], 1, "has no texts"),
        ([0], 1e-30, "says nothing of the inputs"),
    ],
)
def test_what_cannot_be_counted_is_refused(received, epsilon, message, tmp_path):
    twice = np.eye(3, dtype="float32")[[0, 1, 1]]
    CodebookNoise(1.0).fit(np.eye(3), [0, 1, 2]).save(path := tmp_path / "codebook")
    rewrite(path, codewords=twice)
    with pytest.raises(ValueError, match=message):
        refimpl.load(path).estimate_shares(received, epsilon)


def test_whole_vectors_are_not_counted_as_numbers():
    noise = CodebookNoise(2.0).fit(np.eye(3), ["a", "b", "c"])
    with pytest.raises(ValueError, match="could be vectors"):
        noise.estimate_shares(noise(np.eye(3)).astype(int).tolist(), 2.0)


def test_a_seed_can_be_taken_away():
    noise, rows = CodebookNoise(0.1, seed=0).fit(np.eye(3), ["a", "b", "c"]), np.ones((200, 3))
    assert (copy.deepcopy(noise).choose(rows) == copy.deepcopy(noise).choose(rows)).all()
    noise.seed = None
    assert (copy.deepcopy(noise).choose(rows) != copy.deepcopy(noise).choose(rows)).any()
