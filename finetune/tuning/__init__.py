"""Chooses the settings for `init` and `fit`."""
