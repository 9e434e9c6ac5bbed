"""What a language model learns from: examples, pairs, rewards or a teacher. Start with supervised.py."""
