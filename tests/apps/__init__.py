"""Apps that test modules share."""
