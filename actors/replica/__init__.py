"""One replica of an agent, which calls its handlers and reports their turns."""
