"""Rows that share a header, as columns of text that know which file and row they came from."""

import io
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpubench.errors import InputError
from gpubench.store.cells import unguard
from gpubench.store.columns import COLUMNS
from gpubench.store.numbers import decimal_marks, parse_number, parse_share, parse_truth
from gpubench.store.records import Block

_SHARES = ("noise", "threshold")


class Sheet:
    """Each distinct cell of a column is converted once, which is what makes reading quick."""

    def __init__(self, blocks: Sequence[Block], without: Collection[str]) -> None:
        self.blocks = blocks
        self.length = sum(len(block.lines) for block in blocks)
        self._columns = {
            name: pd.factorize(cells) for name, cells in self._tokenize(without).items()
        }

    def __contains__(self, column: str) -> bool:
        return column in self._columns

    def cell(self, column: str, index: int) -> str:
        codes, distinct = self._columns[column]
        return str(distinct[codes[index]])

    def distinct(self, column: str) -> list[str]:
        return list(self._columns[column][1]) if column in self else []

    def map(self, column: str, convert: Callable[[str], Any], dtype: type) -> NDArray[Any]:
        """The column, converted. A ValueError becomes a refusal of the first row at fault."""
        if column not in self:
            return np.full(self.length, convert(""), dtype)
        codes, distinct = self._columns[column]
        values = np.empty(len(distinct), dtype)
        for code, cell in enumerate(distinct):
            try:
                values[code] = convert(cell)
            except ValueError as error:
                raise self.refusal(int(np.argmax(codes == code)), column, str(error)) from error
        return np.asarray(values[codes])

    def values(self, column: str) -> NDArray[Any]:
        """The column as its type: text as str, and numbers and truth values as float64."""
        if COLUMNS[column] is str:
            return self.map(column, lambda cell: unguard(cell.strip()), object)
        if COLUMNS[column] is bool:
            return self.map(column, parse_truth, float)
        if column in self._plain_numbers:
            return self._plain_numbers[column]
        parse = parse_share if column in _SHARES else parse_number
        return self.map(
            column, lambda cell: parse(cell, self._decimal_mark if cell else None), float
        )

    @property
    def is_plain(self) -> bool:
        """Whether every number is written as Python writes it, so that no locale is in play."""
        return len(self._plain_numbers) == len(self._number_columns)

    def refuse(self, faulty: NDArray[np.bool_], column: str, cause: str) -> None:
        if faulty.any():
            raise self.refusal(int(faulty.argmax()), column, cause)

    def refusal(self, index: int, column: str, cause: str) -> InputError:
        cell = self.cell(column, index) if column in self else ""
        shown = repr(cell[:60]) if cell else "an empty cell"
        return InputError(f"{self.place(index)}, column {column}: {shown} {cause}.")

    def place(self, index: int) -> str:
        for block in self.blocks:
            if index < len(block.rows):
                return f"{block.path}, row {block.rows[index]}"
            index -= len(block.rows)
        raise IndexError(index)

    @cached_property
    def _number_columns(self) -> list[str]:
        return [name for name in self._columns if COLUMNS[name] in (int, float)]

    @cached_property
    def _plain_numbers(self) -> dict[str, NDArray[np.float64]]:
        # With any other separator, or beside a decimal comma, 1.234 may be 1234.
        if self.blocks[0].separator != ",":
            return {}
        columns = {}
        for name in self._number_columns:
            codes, distinct = self._columns[name]
            try:
                columns[name] = np.where(distinct == "", "nan", distinct).astype(float)[codes]
            except ValueError:
                if any("," in cell for cell in distinct):
                    return {}
        return columns

    @cached_property
    def _decimal_mark(self) -> str | None:
        cells = [cell for name in self._number_columns for cell in self.distinct(name)]
        if self.blocks[0].separator != ";" and not any("," in cell for cell in cells):
            return "."
        marks = decimal_marks(cells)
        return marks.pop() if len(marks) == 1 else None

    def _tokenize(self, without: Collection[str]) -> dict[str, NDArray[np.object_]]:
        first = self.blocks[0]
        wanted = {
            position: name
            for position, name in enumerate(first.columns)
            if name in COLUMNS and name not in without
        }
        if not self.length:
            return {}
        text = "".join(line + "\n" for block in self.blocks for line in block.lines)
        try:
            table = pd.read_csv(
                io.BytesIO(text.encode()),
                sep=first.separator,
                header=None,
                names=range(len(first.columns)),
                usecols=list(wanted),
                index_col=False,
                dtype=object,
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,
            )
        except ValueError:
            table = pd.DataFrame()
        if len(table) != self.length:
            quoted = (line for block in self.blocks for line in block.lines)
            index = next((i for i, line in enumerate(quoted) if '"' in line), 0)
            raise InputError(f"{self.place(index)} or below: a quote stands inside a cell.")
        return {name: table[position].to_numpy() for position, name in wanted.items()}
