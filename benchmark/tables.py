"""Markdown tables, printed a row at a time."""

import sys


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def print_chosen(tables, usage):
    """Those that the command line names, or else all."""
    if unknown := set(sys.argv[1:]) - set(tables):
        sys.exit(f"no table {unknown.pop()!r}\n\n{usage}")
    for name in sys.argv[1:] or tables:
        tables[name]()
