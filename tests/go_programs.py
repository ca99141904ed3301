"""Finds or builds the Go programs that tests run."""

import atexit
import functools
import os
import pathlib
import shutil
import subprocess
import tempfile

REPOSITORY = pathlib.Path(__file__).resolve().parent.parent


@functools.cache
def go_program(package: str) -> pathlib.Path:
    """Return the binary of a main package such as "rendezvous/internal/interop".

    It is named after the last path element. $MOONCAKE_TEST_BIN names a folder of ready-made ones, for
    hosts that have no Go. Otherwise it is built, once per process.
    """
    name = pathlib.PurePosixPath(package).name
    if ready_made := os.environ.get("MOONCAKE_TEST_BIN"):
        program = pathlib.Path(ready_made).resolve() / name
        if not program.is_file():
            raise FileNotFoundError(f"MOONCAKE_TEST_BIN has no {program}: build ./{package} into it")
        return program

    folder = tempfile.mkdtemp(prefix="mooncake-test-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    program = pathlib.Path(folder) / name
    subprocess.run(["go", "build", "-o", program, f"./{package}"], cwd=REPOSITORY, check=True)
    return program
