"""Any other model, run by transformers."""
