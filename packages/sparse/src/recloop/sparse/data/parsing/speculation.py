"""Speculative execution of stateful column parsers, with the results of serial execution.

A worker thread parses a chunk with a copy of the parser's state. The consumer then commits the
attempts in chunk order, and repeats any that started from a state that has since changed. A state
changes a few times in a file at most (the decimal mark, the date order, a new label value).
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa

from recloop.sparse.data.parsing.column_parsers import ParsedColumn


class Attempt(NamedTuple):
    state_before: list[dict[str, object]]
    state_after: list[dict[str, object]]
    result: ParsedColumn | Exception


class SpeculativeParser:
    """Computes `function(column, *parsers)`.

    All state must be in the attributes of `parsers`, as immutable values.
    """

    def __init__(self, function: Callable[..., ParsedColumn], *parsers: object) -> None:
        self._function = function
        self._parsers = parsers

    def attempt_parse(self, column: pa.Array) -> Attempt:
        """Parse `column` without changing the state. Thread-safe."""
        copies = [copy.copy(parser) for parser in self._parsers]
        state_before = [vars(parser).copy() for parser in copies]
        result: ParsedColumn | Exception
        try:
            result = self._function(column, *copies)
        except Exception as error:  # raised only if the attempt is committed
            result = error
        return Attempt(state_before, [vars(parser) for parser in copies], result)

    def is_stale(self, attempt: Attempt) -> bool:
        return attempt.state_before != [vars(parser) for parser in self._parsers]

    def commit_state(self, attempt: Attempt) -> None:
        for parser, state in zip(self._parsers, attempt.state_after, strict=True):
            vars(parser).update(state)
