"""Runs the ClickHouse engine that chdb embeds, with ClickHouse's own HTTP and TCP handlers.

Usage: server.py DIRECTORY. Reads DIRECTORY/config.xml. Removes DIRECTORY and exits when standard input closes.
"""

import os
import shutil
import sys
import threading

import chdb

# The handlers listen only while this query runs, so it never ends.
LISTEN_QUERY = """
    SYSTEM START LISTEN TCP;
    SYSTEM START LISTEN HTTP;
    SELECT sleep(3) FROM system.numbers SETTINGS max_block_size = 1 FORMAT Null
"""


def exit_on_end_of_input(directory: str) -> None:
    sys.stdin.read()
    # A background merge may still create files.
    for _ in range(3):
        shutil.rmtree(directory, ignore_errors=True)
    os._exit(0)


def main() -> None:
    directory = sys.argv[1]
    os.chdir(directory)
    threading.Thread(target=exit_on_end_of_input, args=[directory], daemon=True).start()
    # The public API runs the engine in a mode that cannot listen.
    result = chdb._chdb.query(LISTEN_QUERY, "TSV", path=os.path.join(directory, "data"))  # type: ignore[attr-defined]
    sys.exit(f"ClickHouse stopped: {result.error_message()}")


if __name__ == "__main__":
    main()
