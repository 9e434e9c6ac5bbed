"""From the user's files to the batches of a step. Each stage imports only the ones above it.

read/       a `data` setting -> files -> rows
forms/      a row, in any known form -> a conversation or a text
tokenize/   a conversation or a text -> samples: tokens, and which of them are trained
cache/      runs the three stages above once for each source, and keeps the samples on disk
columns.py  what the cache found in the columns -> the names to read them by, or a question for the user
source.py   the cached samples, as windows that fit `seq_len`
order.py    samples -> packs
tree.py     packs -> micro-batches

dataset.py drives the stages up to source.py, and loader.py drives the rest.
For preference data, pair_source.py stands in for source.py, and pair_batches.py for tree.py.
"""
