"""Runs the parsers' property tests on new random input: `python -m tests.fuzz [SECONDS] [PARSER...]`."""

import faulthandler
import logging
import os
import pkgutil
import resource
import sys
import time

from hypothesis import HealthCheck, settings

MAX_MEMORY_BYTES = 4 * 2**30
TESTS_BY_PARSER = {
    "patterns": "tests.actors.test_parsers:test_valid_pattern_matches_same_topics_as_its_regular_expression",
    "frames": "tests.cluster.test_transport:test_corrupt_frame_yields_valid_items_or_protocol_error",
    "envelopes": "tests.cluster.test_bridges:test_entry_is_rejected_as_invalid_or_is_safe_to_journal_and_load",
    "records": "tests.actors.test_parsers:test_corrupt_record_is_reported_without_broker_restarts",
    "entries": "tests.actors.test_parsers:test_corrupt_log_recovers_or_is_reported_as_corrupt",
}


def run_fuzz_test(test, seconds):
    """Run the Hypothesis test `test` repeatedly for `seconds`, and return the number of inputs that passed."""
    inner_test, passed_count = test.hypothesis.inner_test, 0

    def run_and_count(*args, **kwargs):
        nonlocal passed_count
        inner_test(*args, **kwargs)
        passed_count += 1

    test.hypothesis.inner_test = run_and_count
    faulthandler.dump_traceback_later(seconds + 120, exit=True)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        test()
    return passed_count


def main(seconds="45", *parsers):
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    logging.disable()
    settings.register_profile("fuzz", database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])
    settings.load_profile("fuzz")
    for parser in parsers or TESTS_BY_PARSER:
        passed_count = run_fuzz_test(pkgutil.resolve_name(TESTS_BY_PARSER[parser]), float(seconds))
        print(f"{parser:10} {passed_count:9,} inputs passed", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
