"""Data that crosses processes or is stored. Nothing here imports pydantic."""
