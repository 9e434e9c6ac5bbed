"""What `finetune eval` does. Start with evaluation.py."""
