"""From a row in any known form to a conversation. Start with rows.py."""
