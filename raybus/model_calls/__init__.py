"""What the adapters of agent frameworks share. No module in this package imports an agent framework."""
