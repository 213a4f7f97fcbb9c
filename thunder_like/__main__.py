"""The command line: `python -m thunder_like check`."""

import argparse
import faulthandler
import sys

from thunder_like.tools.self_check import check


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m thunder_like")
    summary = "describe this computer, and compare each family of kernels with eager"
    commands = parser.add_subparsers(required=True, metavar="command")
    command = commands.add_parser("check", help=summary, description=summary)
    command.add_argument("--no-timing", action="store_true", help="only compare the results")
    arguments = parser.parse_args()
    faulthandler.enable()  # if a kernel crashes, the report still says where
    return 0 if check(is_timed=not arguments.no_timing) else 1


if __name__ == "__main__":
    sys.exit(main())
