"""The broker's handlers of client requests."""
