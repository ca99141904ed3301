"""PyTorch's own distributed_test.py, run against mooncake-cpu by torch_suite.py."""

import contextlib
import json
import os
import pathlib
import re
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.timeout(900)

LEAST_PASSED = 123
# The reasons for which the suite itself may skip a test. Its NCCL tests all take CUDA tensors.
LACKS = re.compile(r"CUDA|accelerator|NCCL|no torchvision", re.IGNORECASE)
# These need GPUs too, but PyTorch 2.11 skips them first as flaky.
FLAKY_GPU_TESTS = {"test_ddp_hook_pickling_powerSGD", "test_ddp_profiling_autograd_profiler"}

# Excluded tests still run, and must fail with the error that shows their reason.
GLOO_ONLY_BARRIER = (
    "expects the error text of ProcessGroupGloo; PyTorch 2.11 also refuses the call for any other name",
    r'does not match "mooncake: timed out|monitored_barrier is only implemented for GLOO',
)
EXCLUDED = {
    "test_monitored_barrier_failure_order": GLOO_ONLY_BARRIER,
    "test_monitored_barrier_gloo": GLOO_ONLY_BARRIER,
    "test_monitored_barrier_gloo_rank_0_timeout": GLOO_ONLY_BARRIER,
    "test_monitored_barrier_gloo_subgroup": GLOO_ONLY_BARRIER,
    "test_monitored_barrier_wait_all_ranks": GLOO_ONLY_BARRIER,
    "test_barrier_timeout_arg": (
        "expects the error text of ProcessGroupGloo, while the peers destroy the group",
        r'does not match "mooncake: (timed out|lost rank)',
    ),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The reason for each test, by its outcome and then its name."""
    report = tmp_path_factory.mktemp("torch_suite") / "outcomes.json"
    command = [sys.executable, pathlib.Path(__file__).with_name("torch_suite.py"), "--json", report]
    with subprocess.Popen(command, start_new_session=True) as driver:
        try:
            assert driver.wait() == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)
    by_outcome = {"passed": {}, "skipped": {}, "failed": {}}
    for name, (outcome, reason) in json.loads(report.read_text()).items():
        by_outcome[outcome][name] = reason
    return by_outcome


def test_only_excluded_tests_fail(outcomes):
    failures = [f"{name}: {log}" for name, log in outcomes["failed"].items() if name not in EXCLUDED]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def test_excluded_tests_fail_for_their_stated_reason(outcomes):
    # Not every version of PyTorch has all of them.
    for name, (reason, error) in EXCLUDED.items():
        assert name not in outcomes["passed"] | outcomes["skipped"], f"{name} need not be excluded"
        if log := outcomes["failed"].get(name):
            assert re.search(error, log), f"{name} is excluded because it {reason}, but got {log}"


def test_tests_are_skipped_only_for_lack_of_gpus_or_torchvision(outcomes):
    assert {name for name, why in outcomes["skipped"].items() if not LACKS.search(why)} <= FLAKY_GPU_TESTS


def test_enough_tests_pass(outcomes):
    assert len(outcomes["passed"]) >= LEAST_PASSED
