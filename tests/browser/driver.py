"""Drives Chromium for the tests: reads one JSON array of a command and its arguments on each line of standard input,
and writes its result as one JSON line. Exits when standard input closes.
"""

import json
import shutil
import sys
from collections.abc import Callable
from typing import Any

from playwright.sync_api import sync_playwright

CHROMIUM_ARGUMENTS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
TIMEOUT_MS = 90_000


def main() -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_ARGUMENTS)
        page = browser.new_page(has_touch=True, locale="en-GB", timezone_id="Europe/Oslo")
        page.set_default_timeout(TIMEOUT_MS)
        script_errors: list[str] = []
        page.on("pageerror", lambda error: script_errors.append(str(error)))
        commands: dict[str, Callable[..., Any]] = {
            "open": lambda url: bool(page.goto(url)),
            "resize": lambda width, height: page.set_viewport_size({"width": width, "height": height}),
            "click": page.click,
            "tap": page.tap,
            "press": page.press,
            "evaluate": page.evaluate,
            "screenshot": lambda path: bool(page.screenshot(path=path, full_page=True)),
        }
        for line in sys.stdin:
            command, *arguments = json.loads(line)
            result = commands[command](*arguments)
            if script_errors:
                sys.exit(f"the page's script failed: {script_errors}")
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
