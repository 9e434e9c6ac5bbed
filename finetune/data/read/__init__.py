"""From a data setting to files, and from files to rows. Start with sources.py."""
