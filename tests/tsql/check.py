"""Checks that SQL Server 2012 could compile each batch that the tests have sent to the stand-in server.

Usage: check.py SCRIPTDOM_DLL REQUEST_LOG. The log has batches that each end with a NUL character. Microsoft's parser
checks the grammar. It accepts any function name, so names are checked against allowed_functions.txt.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pythonnet

# Text that the server compiles when it runs the batch, unless that text is only the start of a concatenation.
DYNAMIC_SQL = re.compile(r"(?:\bEXEC\s*\(\s*|\bsp_executesql\s+)N'((?:[^']++|'')*+)'(?!\s*\+)", re.IGNORECASE)
# The parser lacks these options of the wire protocol's bulk load, which Microsoft's driver writes.
BULK_LOAD_OPTIONS = re.compile(r"^(INSERT BULK .*) WITH \([A-Z_, ]+\)$", re.DOTALL)
NOT_CODE = re.compile(r"'(?:[^']++|'')*+'|\[(?:[^\]]++|\]\])*+\]|\"[^\"]*+\"|--[^\n]*+|/\*.*?\*/", re.DOTALL)
# An unqualified name before a parenthesis, unless it is an alias or a table with its column list.
CALL = re.compile(r"(?:\b(?:AS|INTO|TABLE|INSERT|ON|WITH)\s+[\w#]+\s*\(|(?<![\w.#@$])([A-Z_]\w*)\s*\()", re.IGNORECASE)
# Batches that differ only in generated names or in numbers have the same grammar.
VARIABLE_PART = re.compile(r"[0-9a-f]{8,}|\d+")
CONTEXT_LENGTH = 80
# One test sends a step with this syntax error on purpose.
INVALID_STEP = "SELEC 1 2"

# Each must be refused, or the check itself is broken.
NEWER_BATCHES = [
    "DROP TABLE IF EXISTS t",
    "SELECT STRING_AGG(a, ',') FROM t",
    "EXEC (N'SELECT a AT TIME ZONE ''UTC'' FROM t')",
]


class BatchChecker:
    def __init__(self, library_path: Path) -> None:
        pythonnet.load("coreclr")
        # These modules exist only once the runtime, and then the library, is loaded.
        import clr

        clr.AddReference(str(library_path.resolve()))
        from Microsoft.SqlServer.TransactSql.ScriptDom import TSql110Parser
        from System.IO import StringReader

        self.parser: Any = TSql110Parser(True)
        self.create_reader: Any = StringReader
        allowed_text = Path(__file__).with_name("allowed_functions.txt").read_text()
        self.allowed_names = set(re.sub("#.*", "", allowed_text).upper().split())

    def find_errors(self, batch: str) -> Iterator[str]:
        _, parse_errors = self.parser.Parse(self.create_reader(batch), None)
        for error in parse_errors:
            context = batch[max(0, error.Offset - CONTEXT_LENGTH) : error.Offset + CONTEXT_LENGTH]
            yield f"{error.Message} In: {context!r}"
        called_names = {name.upper() for name in CALL.findall(NOT_CODE.sub(" ? ", batch)) if name}
        for name in sorted(called_names - self.allowed_names):
            yield f"{name} is not in allowed_functions.txt"
        for text in DYNAMIC_SQL.findall(batch):
            yield from self.find_errors(text.replace("''", "'"))


def main() -> None:
    library_path, log_path = map(Path, sys.argv[1:])
    checker = BatchChecker(library_path)
    for batch in NEWER_BATCHES:
        if not any(checker.find_errors(batch)):
            sys.exit(f"the check accepts {batch!r}, which SQL Server 2012 refuses")

    batches = [BULK_LOAD_OPTIONS.sub(r"\1", batch) for batch in log_path.read_text().split("\0")[:-1]]
    if not batches:
        sys.exit(f"{log_path} has no batch")
    distinct_batches = {VARIABLE_PART.sub("0", batch): batch for batch in set(batches) if INVALID_STEP not in batch}
    errors = sorted({error for batch in distinct_batches.values() for error in checker.find_errors(batch)})
    print(f"{len(batches)} batches, {len(distinct_batches)} distinct, {len(errors)} errors", *errors, sep="\n")
    sys.exit(bool(errors))


if __name__ == "__main__":
    main()
