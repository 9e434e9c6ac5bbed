"""A run's folder and its checkpoints: starting, saving, resuming and stopping."""
