"""Writes a model for other tools, with its card, and verifies it there. Start with targets.py."""
