"""Writes the references in docs/ from the code. With --check, only says what is wrong."""

import argparse
import difflib
import sys

from api_page import api_page
from cli_page import cli_page
from definitions import ROOT
from json_page import json_page

COMMAND = "python docs/generate"
NOTICE = f"<!-- Written by `{COMMAND}` from the code. Change that, and run it again. -->\n\n"
PAGES = {"docs/api.md": api_page, "docs/cli.md": cli_page, "docs/json.md": json_page}


def main() -> int:
    parser = argparse.ArgumentParser(prog=COMMAND, description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing")
    check = parser.parse_args().check
    problems = []
    for name, make in PAGES.items():
        lines, undescribed = make()
        problems += [f"{what}, then run `{COMMAND}`." for what in undescribed]
        text = NOTICE + "\n".join(lines).rstrip() + "\n"
        if not check:
            (ROOT / name).write_text(text, encoding="utf-8", newline="\n")
        elif changes := _changes((ROOT / name).read_text(encoding="utf-8"), text):
            problems.append(f"{name} is stale. Run `{COMMAND}`.\n{changes}")
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


def _changes(old: str, new: str) -> str:
    return "\n".join(difflib.unified_diff(old.split("\n"), new.split("\n"), n=0, lineterm=""))


if __name__ == "__main__":
    sys.exit(main())
