from finetune.tasks.open_task import _open_on_apple_gpu as open_on_apple_gpu  # noqa: F401  # OLD
