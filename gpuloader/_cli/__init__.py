"""The `gpuloader` command. Exit status 0 is success, 1 bad data or a failed check, and 2 bad usage."""

import argparse
import sys
from collections.abc import Sequence

from gpuloader._cli import bench, doctor
from gpuloader._errors import DataError

_COMMANDS = {"bench": bench, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gpuloader", description="Fast, padded batches of variable-length data.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.SUMMARY,
            description=module.SUMMARY,
            epilog=f"example:\n  {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except (DataError, OSError) as error:
        print(f"gpuloader {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
