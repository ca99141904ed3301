"""`python -m mooncake`: the commands that need PyTorch."""

import argparse
import importlib
import sys


def main(argv: list[str]) -> int | None:
    if argv[:1] == ["bench"]:
        status: int | None = importlib.import_module("mooncake.bench").main(argv[1:])
        return status

    parser = argparse.ArgumentParser(prog="python -m mooncake")
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("build", help="compile the shim for this PyTorch now, not at first use")
    commands.add_parser("bench", help="time collectives through PyTorch, beside a peer")
    parser.parse_args(argv)

    from mooncake import _build

    try:
        print(_build.build_shim())
    except _build.BuildError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
