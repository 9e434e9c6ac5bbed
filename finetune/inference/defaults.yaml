# The settings for a model that comes without a run's args.yaml.
seq_len: 8192
