"""The controller, which holds the desired state of a running app."""
