"""Reads CSV, TSV and other delimited text as Excel, R, pandas and corpora write them.

The header settles the dialect: it is the line that names a column to score. Sniffing the data's
statistics would not do for prose. DuckDB's sniffer drops rows that have fewer commas than later
ones, and both it and CleverCSV take the apostrophes of 'tis the dogs' for quotes.
"""

import io
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from scorer.errors import InputError
from scorer.reader import files, headers, quoting, spreadsheets
from scorer.reader.files import InputFile
from scorer.reader.lines import Lines
from scorer.reader.quoting import Dialect, Record
from scorer.reader.rows import Row, numbered_names

_SAMPLE = 2**20  # characters
_SAMPLE_ROWS = 100
_EXCELS_HINT = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]', re.IGNORECASE)
_QUOTED_NAMES = re.compile(r'"[\w.]+"( "[\w.]+")*\r?\n["\d]')  # as `write.table` starts


class TableStart(NamedTuple):
    dialect: Dialect
    above: int  # the number of records above the header


def detect(file: InputFile, head: str) -> TableStart | None:
    """None for plain text."""
    hint, is_from_r = _EXCELS_HINT.match(head), bool(_QUOTED_NAMES.match(head))
    is_table = file.suffix in (".csv", ".tsv") or bool(hint)
    delimiters = hint[1] if hint else ",;\t|" if file.suffix == ".csv" else "\t,;|"
    if not hint and (is_from_r or file.suffix == ".dat"):
        delimiters = " " + delimiters if is_from_r else delimiters + " "
    samples = {delimiter: _sample(head, delimiter, bool(hint)) for delimiter in delimiters}
    if file.layout.no_header:
        # Commas may be those of prose, unless the file's name says otherwise.
        usable = delimiters if file.suffix == ".csv" else delimiters[0]
        fitting = (one for one in usable if _is_grid(samples[one], 1))
        return TableStart(Dialect(next(fitting, delimiters[0])), bool(hint))
    found = {d: headers.wanted_among(rows, file.layout.named) for d, rows in samples.items()}
    places = {delimiter: index for delimiter, index in found.items() if index is not None}
    if not (is_table or is_from_r):
        places = {d: n for d, n in places.items() if _is_table(file, d, samples[d], n)}
    # Split at another delimiter, a row further down may seem to name a column too.
    places = {delimiter: n for delimiter, n in places.items() if n == min(places.values())}
    if not places:
        if not (is_table or is_from_r or _is_grid(samples["\t"], 2)):
            return None
        usable = delimiters if is_table or is_from_r else "\t"
        places = {delimiter: headers.first_among(samples[delimiter]) for delimiter in usable}
    header = {delimiter: samples[delimiter][index] for delimiter, index in places.items()}
    delimiter = max(places, key=lambda one: len(header[one]))
    is_spaced = delimiter == " " or any(name[:1] == " " for name in header[delimiter][1:])
    return TableStart(Dialect(delimiter, is_spaced), places[delimiter])


def _sample(head: str, delimiter: str, has_hint: bool) -> list[list[str]]:
    lines = io.StringIO(head[: 2**16].replace("\0", ""), newline="")
    rows = list(islice(quoting.cells_in(lines, Dialect(delimiter, delimiter == " ")), _SAMPLE_ROWS))
    if len(rows) > 2 and len(head) > 2**16:
        rows.pop()  # it may be cut short
    return [[], *rows[1:]] if has_hint else rows or [[]]


def _is_grid(rows: list[list[str]], fewest: int) -> bool:
    """Lines that all start with a tab are indented text."""
    rows = list(filter(headers.filled, rows))
    widths = set(map(len, rows))
    return len(rows) >= fewest and len(widths) == 1 < min(widths) and any(row[0] for row in rows)


def _is_table(file: InputFile, delimiter: str, rows: list[list[str]], header: int) -> bool:
    """For a name such as .txt, where a line of prose could hold a word such as "text"."""
    names, below = rows[header], list(filter(headers.filled, rows[header + 1 :]))
    if len(names) > 1:
        fitting = sum(len(row) - len(names) in (0, 1) for row in below)
        if delimiter == "\t":
            return 2 * fitting > len(below)
        return fitting == len(below) and len(set(map(len, below))) == 1
    if header or not below:
        return False
    if not file.layout.named and names[0] == "text":
        raise InputError(
            f'{file.path} may be one text, or a table whose only column is "text"; pass --plain or '
            "--text-field text"
        )
    return bool(file.layout.named)


def rows(file: InputFile, table: TableStart, lines: Lines) -> Iterator[Row]:
    dialect, layout = table.dialect, file.layout
    deque(islice(quoting.cells_in(lines, dialect), table.above), 0)
    place, is_quoted = f"{file.path}, line {lines.number + 1}", False
    if layout.no_header:
        ahead = iter(lines.peek(_SAMPLE)[:_SAMPLE_ROWS])
        sample = quoting.cells_in(ahead, dialect._replace(has_quoting=dialect.delimiter != "\t"))
        widths = [len(cells) for cells in sample if headers.filled(cells)]
        names = numbered_names(max(widths, key=widths.count, default=0))
    elif header := quoting.next_record(lines, dialect):
        files.require_text("".join(header.lines), file.path)
        names = headers.names_in(_sound(header, lines).cells, place)
        is_quoted = all(quoted for name, quoted in zip(names, header.quoted, strict=True) if name)
    else:
        return
    is_ours = spreadsheets.is_ours(names)
    names = list(map(spreadsheets.unguarded, names)) if is_ours else names
    has_row_names = not layout.no_header and _has_row_names(lines, dialect, len(names), is_quoted)
    names = [""] * has_row_names + names
    dialect = dialect._replace(
        backslashes=is_quoted and (has_row_names or dialect.delimiter == " ")
    )
    for record in _records(file, lines, dialect, len(names), is_quoted):
        # A row of one column has no separators, so its writer puts quotes where it is empty.
        if not (headers.filled(record.cells) or (len(names) == 1 and record.quoted == [True])):
            continue
        place = f"line {lines.number - len(record.lines) + 1}"
        try:
            files.require_text("".join(record.lines))
            if has_row_names and len(record.cells) < len(names):
                raise InputError(f"it has {len(record.cells)} cells, and others have {len(names)}")
        except InputError as error:
            yield Row(place, error)
            continue
        texts = map(spreadsheets.unguarded, record.cells) if is_ours else record.cells
        cells = [  # R quotes all text, so there a bare NA is a missing value
            None if is_quoted and text == "NA" and not quoted else text
            for text, quoted in zip(texts, record.quoted, strict=True)
        ]
        yield Row(place, headers.record(names, cells))


def _records(
    file: InputFile, lines: Lines, dialect: Dialect, width: int, is_quoted: bool
) -> Iterator[Record]:
    """`is_quoted` says that the header's names are quoted."""
    if dialect.delimiter == "\t" and file.layout.tsv_quotes:
        dialect = dialect._replace(has_quoting=file.layout.tsv_quotes == "csv")
    elif dialect.delimiter == "\t" and not is_quoted:
        # Both readings agree until a cell starts with a quote, however far down that is.
        earlier = deque[str](maxlen=_SAMPLE_ROWS)
        while record := quoting.next_record(lines, dialect._replace(has_quoting=False)):
            if quoting.starts_a_quote(record.lines[0]):
                lines.put_back(record.lines)
                ahead = lines.peek(_SAMPLE)
                is_whole = sum(map(len, ahead)) < _SAMPLE
                has_quoting = quoting.tsv_has_quoting([*earlier, *ahead], width, is_whole, lines)
                dialect = dialect._replace(has_quoting=has_quoting)
                break
            earlier.append(record.lines[0])
            yield record
    while record := _next(lines, dialect, width, is_quoted):
        yield _sound(record, lines)


def _next(lines: Lines, dialect: Dialect, width: int, may_be_rs: bool) -> Record | None:
    """R has two ways to write a quote. A record that does not fit one is read in the other."""
    record = quoting.next_record(lines, dialect)
    if record and may_be_rs and len(record.cells) != width and '\\"' in "".join(record.lines):
        lines.put_back(record.lines)
        return quoting.next_record(lines, dialect._replace(backslashes=not dialect.backslashes))
    return record


def _sound(record: Record, lines: Lines) -> Record:
    """After a broken quote nothing says where the next row starts, so the file is refused."""
    if record.problem:
        place = f"{lines.path}, line {lines.number - len(record.lines) + 1}"
        cure = "; --tsv-quotes text keeps quotes as text" * ("\t" in record.lines[0])
        raise InputError(f"{place}: this is not CSV ({record.problem}){cure}")
    return record


def _has_row_names(lines: Lines, dialect: Dialect, width: int, is_quoted: bool) -> bool:
    """R's `write.table` starts each row with its name, for which the header has no cell."""
    if not is_quoted and dialect.delimiter not in "\t ":
        return False  # the extra cell more likely comes from a comma in the text
    ahead = lines.peek(_SAMPLE)
    rest = Lines(lines.path, "".join(ahead), io.StringIO())
    dialect = dialect._replace(has_quoting=is_quoted, backslashes=is_quoted)
    found = islice(iter(lambda: _next(rest, dialect, width + 1, is_quoted), None), _SAMPLE_ROWS)
    sample = [record for record in found if headers.filled(record.cells)]
    if not is_quoted:  # a quoted cell may hold separators
        sample = list(takewhile(lambda one: not any(c[:1] == '"' for c in one.cells), sample))
    wider = [record for record in sample if len(record.cells) == width + 1]
    firsts = {record.cells[0] for record in wider}
    if 2 * len(wider) <= len(sample) or len(firsts) < len(wider):
        return False
    if is_quoted and not all(record.quoted[0] for record in wider):
        return False
    if any(record.cells[-1] or record.quoted[-1] for record in wider):
        return True
    if not all(map(str.isdecimal, firsts)):
        return False  # each row ends in a separator
    if is_quoted:
        return True
    raise InputError(
        f"{lines.path}: the rows have one more cell than the header, which may be R's row names "
        "at their start, or a stray separator at their end; give the header a cell for it"
    )
