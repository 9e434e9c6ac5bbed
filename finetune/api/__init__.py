"""`finetune.fit` and `finetune.load`. docs/python.md is the manual."""
