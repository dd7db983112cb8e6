"""`python -m tests.fuzz` refers to property tests by name."""

import pkgutil

import pytest
from hypothesis import is_hypothesis_test

from tests.fuzz import TESTS_BY_PARSER


@pytest.mark.parametrize("parser", TESTS_BY_PARSER)
def test_fuzz_target_is_a_property_test(parser):
    assert is_hypothesis_test(pkgutil.resolve_name(TESTS_BY_PARSER[parser]))
