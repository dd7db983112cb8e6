"""A seeded simulation: the real broker, replicas and supervisors on virtual time, with random programs and faults.

`scenario` generates a seed's app settings and programs, `agents` executes them, and `simulator` drives the callers,
humans and faults over `virtual_time`, `network` and `faulty_journal`. The checks are in `reference_model`,
`state_invariants` and `result_checks`. `payments` has the nondeterministic handlers, and `provider` counts and checks
their effects. `budgets` simulates a second app, whose tenants exhaust their budgets, and `busy_sessions` a third,
whose publishes set `if_busy`.
"""

import os

SEED_COUNT = int(os.environ.get("SEED_COUNT", "64"))
"""The seeds that the test suite runs. With the default, at least two seeds cover each required feature."""
