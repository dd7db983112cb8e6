"""Python imports this module at the start of each process of a test, whose `PYTHONPATH` has this directory."""

import gc

# With the default of 700 allocations, garbage collection takes a fifth of the CPU time of imports.
gc.set_threshold(100_000)
