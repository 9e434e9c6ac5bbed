"""Builds a model: finds its files, adds adapters, plans its memory and speeds it up."""
