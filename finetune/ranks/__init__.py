"""A run's processes and their devices, and how the work is split among them."""
