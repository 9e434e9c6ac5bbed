"""Runs a language model's passes, by our transformer or by transformers. Start with base.py."""
