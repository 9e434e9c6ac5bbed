"""Image and video models, as one more task of the loop. Start with task.py."""
