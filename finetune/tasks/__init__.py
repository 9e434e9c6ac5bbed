"""What a language model learns from: examples, or pairs of answers. Start with supervised.py."""
