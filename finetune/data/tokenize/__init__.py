"""From a conversation to tokens and their loss mask. Start with tokenizer.py."""
