"""Word-level tokenization, and token batches for a language model."""

import array
import codecs
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from recloop.core.checkpoint.run_directory import PathLike
from recloop.core.errors import UserError

UNKNOWN_TOKEN = "<unk>"
END_OF_LINE_TOKEN = "<eos>"
_TEST_FRACTION = 0.1


def _tokenize_file(path: Path, token_ids: dict[str, int]) -> Tensor:
    """Split at whitespace, append `<eos>` to each line, and add new words to `token_ids`."""
    tokens = array.array("i")
    try:
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig") as lines:
            for line in lines:
                if "\0" in line:
                    raise UnicodeError
                words = [*line.split(), END_OF_LINE_TOKEN]
                tokens.extend(token_ids.setdefault(word, len(token_ids)) for word in words)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise UserError(
            f"cannot decode {path}: expected text in UTF-8, or in UTF-16 with a byte order mark"
        ) from None
    return torch.from_numpy(np.array(tokens, dtype=np.int64))


def _find_split_file(directory: Path, *split_names: str) -> Path:
    for name in split_names:
        for file_name in (f"{name}.txt", f"wiki.{name}.tokens", f"wiki.{name}.raw"):
            if (directory / file_name).is_file():
                return directory / file_name
    raise UserError(f"{directory} has no {' or '.join(f'{name}.txt' for name in split_names)}")


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Tokenized training and test text."""

    train: Tensor
    """The int64 token IDs of the training text, of shape [token_count]."""
    test: Tensor
    """The int64 token IDs of the test text, of shape [token_count]."""
    words: list[str]
    """The vocabulary, indexed by token ID."""

    @classmethod
    def read(
        cls, train: PathLike, test: PathLike | None = None, *, most_words: int = 50_000
    ) -> Self:
        """Tokenize text files at whitespace. Out-of-vocabulary words become `<unk>`, with ID 0.

        Args:
            train: A UTF-8 or UTF-16 file, or a WikiText directory. For a directory, the training
                text is its `train` file or else its `valid` file, and `test` defaults to its
                `test` file.
            test: The test file. Defaults to holding out the last 10% of the training text.
            most_words: The maximum vocabulary size. The most frequent training words are retained.

        Raises:
            UserError: If a file is missing, unreadable or not text.
        """
        train = Path(train)
        if train.is_dir():
            test = test or _find_split_file(train, "test")
            train = _find_split_file(train, "train", "valid")
        token_ids = {UNKNOWN_TOKEN: 0}
        train_tokens = _tokenize_file(train, token_ids)
        if test is None:
            train_length = round(len(train_tokens) * (1 - _TEST_FRACTION))
            train_tokens, test_tokens = train_tokens.tensor_split([train_length])
        else:
            test_tokens = _tokenize_file(Path(test), token_ids)

        counts = torch.bincount(train_tokens, minlength=len(token_ids))
        counts[0] = len(train_tokens) + 1  # keeps <unk> at ID 0
        vocabulary_size = min(most_words, int((counts > 0).sum()))
        retained_ids = counts.argsort(descending=True, stable=True)[:vocabulary_size]
        new_ids = torch.zeros_like(counts)
        new_ids[retained_ids] = torch.arange(len(retained_ids))
        all_words = list(token_ids)
        words = [all_words[token_id] for token_id in retained_ids.tolist()]
        return cls(new_ids[train_tokens], new_ids[test_tokens], words)

    @classmethod
    def generate(cls, vocabulary: int, tokens: int, seed: int = 0) -> Self:
        """Generate token pairs: a Zipf-distributed token, then a fixed function of that token.

        Args:
            vocabulary: The vocabulary size.
            tokens: The number of training tokens. The test text has a tenth as many.
            seed: The seed of a private generator.
        """
        generator = torch.Generator().manual_seed(seed)
        zipf_weights = 1 / torch.arange(1, vocabulary + 1)
        pair_count = math.ceil(tokens * (1 + _TEST_FRACTION) / 2)
        leading = torch.multinomial(zipf_weights, pair_count, replacement=True, generator=generator)
        successors = torch.randperm(vocabulary, generator=generator)
        token_ids = torch.stack([leading, successors[leading]], dim=1).flatten()
        return cls(token_ids[:tokens], token_ids[tokens:], list(map(str, range(vocabulary))))

    def compute_unigram_perplexity(self, targets: Tensor) -> float:
        """Return the perplexity of the training text's unigram model. Zero counts become 1.

        Args:
            targets: Token IDs of any shape.
        """
        counts = torch.bincount(self.train, minlength=len(self.words)).clamp(min=1).double()
        return math.exp(-(counts / counts.sum()).log()[targets].mean())

    def compute_fingerprint(self) -> list[str]:
        """Hash both texts. Pass this in `fit(fixed=...)` to reject a resume on different text."""
        return [xxhash.xxh3_64_hexdigest(tokens.numpy().data) for tokens in (self.train, self.test)]


class TokenBatches:
    """Yields `(inputs, targets)` of shape [batch_size, length], with targets shifted by one token.

    The last batch may be smaller. Trailing tokens that do not fill a sequence are dropped.

    Args:
        tokens: Token IDs of shape [token_count].
        batch_size: The number of sequences per batch.
        length: The sequence length.
        seed: If set, the sequences are reshuffled for each epoch.

    Raises:
        UserError: If there are fewer than `length + 1` tokens.
    """

    def __init__(
        self, tokens: Tensor, batch_size: int, length: int, seed: int | None = None
    ) -> None:
        if len(tokens) <= length:
            raise UserError(
                f"the text is too short: length={length} needs at least {length + 1} tokens, "
                f"got {len(tokens)}"
            )
        self.rows = tokens.unfold(0, length + 1, length)
        self._batch_size = batch_size
        self._seed = seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Select the shuffle order of the next iteration."""
        self._epoch = epoch

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self._batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = np.arange(len(self.rows))
        if self._seed is not None:
            # RandomState produces the same stream in all NumPy versions.
            np.random.RandomState([self._seed, self._epoch]).shuffle(order)
        for indices in torch.from_numpy(order).split(self._batch_size):
            sequences = self.rows[indices]
            yield sequences[:, :-1], sequences[:, 1:]
