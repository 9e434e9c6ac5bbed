"""Reads and writes weights and adapters, one tensor at a time."""
