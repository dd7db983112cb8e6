"""An adapter for each system under test, written as that system's documentation recommends."""
