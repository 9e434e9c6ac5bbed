from finetune.tasks.preference import needs_reference  # noqa: F401  # OLD
