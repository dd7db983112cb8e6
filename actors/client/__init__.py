"""The client side of the broker protocol."""
