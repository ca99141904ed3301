"""`python -m mooncake bench`. The `mooncake` command runs the benchmark, with `rank` as its ranks."""

import os
import shutil
import sys
import sysconfig


def main(argv: list[str]) -> int:
    """Become the `mooncake` command, so that signals and the exit status are its own."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    command = shutil.which("mooncake", path=os.pathsep.join(folders))
    if command is None:
        print("the package's `mooncake` command is neither beside this Python nor on PATH", file=sys.stderr)
        return 1
    os.execv(command, [command, "bench-pytorch", "--python", sys.executable, *argv])
