"""The broker's decisions that write records."""
