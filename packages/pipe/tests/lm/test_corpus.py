"""Tokenization and token batches."""

import collections
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recloop import core, pipe

TEXT = "the cat sat\n\nthe café  <unk>\tthe cat\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_read_with_any_encoding_and_newline_gives_same_tokens(tmp_path, encoding, newline):
    (tmp_path / "valid.txt").write_text(TEXT, encoding, newline=newline)
    (tmp_path / "test.txt").write_text("the dog sat", encoding)
    corpus = pipe.Corpus.read(tmp_path)
    assert corpus.words == ["<unk>", "the", "<eos>", "cat", "sat", "café"]
    assert [corpus.words[token] for token in corpus.train] == TEXT.replace("\n", " <eos> ").split()
    assert corpus.test.tolist() == [1, 0, 4, 2]
    counts = collections.Counter(corpus.train.tolist())
    expected = math.prod(11 / counts[token] for token in [1, 0, 4, 2]) ** (1 / 4)
    assert corpus.compute_unigram_perplexity(corpus.test) == pytest.approx(expected)


def test_read_maps_rare_and_test_only_words_to_unknown(tmp_path):
    (tmp_path / "book").write_text("a a b " * 5 + "a a c late")
    corpus = pipe.Corpus.read(tmp_path / "book", most_words=3)
    assert corpus.words == ["<unk>", "a", "b"]
    assert corpus.train.tolist()[-3:] == [1, 1, 0]
    assert corpus.test.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"caf\xe9", "cannot decode"),
        (b"a\0b\0", "cannot decode"),
        (b"", "too short"),
    ],
)
def test_read_with_invalid_file_raises_user_error(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(core.UserError, match=message):
        pipe.TokenBatches(pipe.Corpus.read(tmp_path / "text").train, 2, 4)


@given(st.integers(9, 60), st.integers(1, 5), st.integers(1, 8), st.none() | st.integers(0, 9))
def test_token_batches_yield_each_target_once(token_count, batch_size, length, seed):
    batches = pipe.TokenBatches(torch.arange(token_count), batch_size, length, seed)
    assert len(list(batches)) == len(batches)
    inputs, targets = (torch.cat(tensors).flatten() for tensors in zip(*batches, strict=True))
    assert torch.equal(inputs + 1, targets)
    assert sorted(inputs.tolist()) == list(range((token_count - 1) // length * length))
