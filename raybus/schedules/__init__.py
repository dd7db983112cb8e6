"""`Schedule`, and the agent that starts its runs."""
