"""Starts or joins Ray, and pickles user code for it."""
