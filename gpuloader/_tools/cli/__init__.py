"""The `gpuloader` command. Exit status 0 is success, 1 bad data or a failed check, and 2 bad usage."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

import torch

from gpuloader._errors import DataError
from gpuloader._text import plain
from gpuloader._tools.cli import bench, doctor, inspect, options, pack

_COMMANDS = {"bench": bench, "inspect": inspect, "pack": pack, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, by default from `sys.argv`, and return its exit status."""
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
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name in another script must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _complain(arguments, f"warning: {message}")
            status = int(_COMMANDS[arguments.command].run(arguments))
        sys.stdout.flush()
        return status
    except argparse.ArgumentError as error:  # Arguments that parse, but make no sense together.
        commands.choices[arguments.command].error(plain(str(error)))
    except BrokenPipeError:  # The reader, such as `head`, has had enough. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DataError, ImportError, OSError, MemoryError, torch.cuda.OutOfMemoryError) as error:
        _complain(arguments, _wording(error))
        return 1
    except KeyboardInterrupt:
        return 130


def _wording(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}."
    return str(error) or "memory ran out."


def _complain(arguments: argparse.Namespace, message: str) -> None:
    """Print an error or a warning to stderr, with the flags for any Python arguments that it suggests."""
    lines = f"gpuloader {arguments.command}: {message}".split("\n")
    if flags := options.flags_for(message, arguments):
        lines.append(f"On the command line, use {' or '.join(flags)}.")
    print(*map(plain, lines), sep="\n", file=sys.stderr)
