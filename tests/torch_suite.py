"""Runs the CPU tests of PyTorch's own distributed_test.py against a backend.

This is a program of its own, since importing the suite changes PyTorch's global settings.
It only reports each test's outcome: test_torch_suite.py judges them.
"""

import argparse
import concurrent.futures
import importlib.util
import json
import multiprocessing
import multiprocessing.connection
import os
import pathlib
import sys
import time
import unittest

RANKS = 4
TEST_TIMEOUT_S = 90
# The tests spend most of their time asleep, in the suite's barriers.
TESTS_AT_ONCE = 3

# PyTorch reads these at import. The suite's GPU tests want a GPU for each rank.
os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", WORLD_SIZE=str(RANKS), INIT_METHOD="file://")

import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed  # noqa: E402

import mooncake.pg  # noqa: E402

# Ranks are forked with the suite loaded. That is safe, as only they load the Go runtime.
_processes = multiprocessing.get_context("fork")
_suites = []


def lift_needless_skips():
    def keep(test):
        return test

    # Tests of subgroups need 3 ranks, but below 8 the suite runs them only for a backend named mpi.
    common_distributed.skip_if_small_worldsize = keep
    # A link to PyTorch's tracker marks a test that fails, or sometimes does, with its own backends.
    skip = unittest.skip
    unittest.skip = unittest.case.skip = lambda why: keep if "github.com/pytorch" in why else skip(why)


def load_suite(posing_as, backend):
    """Import the suite with the skips that it picks for one backend, and point it at another."""
    os.environ["BACKEND"] = posing_as
    path = pathlib.Path(common_distributed.__file__).parent / "distributed" / "distributed_test.py"
    spec = importlib.util.spec_from_file_location(f"distributed_test_as_{posing_as}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    os.environ["BACKEND"] = module.BACKEND = backend
    module.PROFILING_SUPPORTED_BACKENDS.append(backend)
    module.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append(backend)

    class Suite(module.TestDistBackend, module.DistributedTest._DistTestBase):
        def run_test(self, name, pipe):
            assert dist.get_backend() == backend
            module.INIT_METHOD = os.environ["INIT_METHOD"]
            # These make no group, and read the name only to choose the device of their model.
            if name.startswith("test_accumulate_gradients_no_sync"):
                module.BACKEND = posing_as
            super().run_test(name, pipe)

    return Suite


def run_rank(suite, name, rank, folder):
    with open(folder / f"rank{rank}.log", "w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    # The suite wants a pipe to its parent, but also logs all that it sends there.
    _parent, pipe = _processes.Pipe()
    suite._run(rank, name, str(folder / "store"), pipe)


def await_ranks(ranks, skips):
    """Return each rank's exit status, and None for those that had to be killed."""
    deadline = time.monotonic() + TEST_TIMEOUT_S
    while (running := [rank.sentinel for rank in ranks if rank.is_alive()]) and time.monotonic() < deadline:
        multiprocessing.connection.wait(running, 0.1)
        if any(rank.exitcode not in (None, 0, *skips) for rank in ranks):
            deadline = min(deadline, time.monotonic() + 1)
    statuses = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
        rank.join()
    return statuses


def run_test(name):
    """Return "passed", "skipped" or "failed", and the reason."""
    reasons = [getattr(getattr(suite, name), "__unittest_skip_why__", None) for suite in _suites]
    if None not in reasons:
        return "skipped", reasons[0]
    suite = _suites[reasons.index(None)]
    skips = {skip.exit_code: skip.message for skip in common_distributed.TEST_SKIPS.values()}
    common_distributed.initialize_temp_directories()
    try:
        folder = pathlib.Path(os.environ["TEMP_DIR"])
        ranks = [_processes.Process(target=run_rank, args=(suite, name, r, folder)) for r in range(RANKS)]
        for rank in ranks:
            rank.start()
        statuses = await_ranks(ranks, skips)
        logs = "".join(f"\n{log.name}:\n{log.read_text()}" for log in sorted(folder.glob("*.log")))
    finally:
        common_distributed.cleanup_temp_dir()
    if set(statuses) == {0}:
        return "passed", ""
    if len(set(statuses)) == 1 and statuses[0] in skips:
        return "skipped", skips[statuses[0]]
    return "failed", f"exit statuses {statuses}{logs}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default=mooncake.pg.BACKENDS["cpu"])
    parser.add_argument("--json", type=pathlib.Path, help="where to write each test's outcome and reason")
    parser.add_argument("tests", nargs="*", help="by default all")
    args = parser.parse_args()
    lift_needless_skips()
    _suites.extend(load_suite(posing_as, args.backend) for posing_as in ("gloo", "mpi"))
    names = args.tests or unittest.defaultTestLoader.getTestCaseNames(_suites[0])
    outcomes = {}
    with concurrent.futures.ProcessPoolExecutor(TESTS_AT_ONCE, _processes) as pool:
        for name, outcome in zip(names, pool.map(run_test, names), strict=True):
            outcomes[name] = outcome
            print(name, *outcome, flush=True)
    if args.json:
        args.json.write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
