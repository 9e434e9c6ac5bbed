"""Each family's config and blocks. known.py lists them."""
