"""Opens a saved model and generates with it. Start with session.py."""
