"""`raybus run --input`: runs a file of inputs, with a checkpoint to resume from."""
