"""From the user's files to the batches of a step.

read/       a `data` setting -> files -> rows
forms/      a row, in any known form -> an example: plain text, or one or two conversations
image_files.py  the images that an example names -> pictures
tokenize/   a text or a conversation -> samples: tokens, and which of them are trained
encoder.py  runs the three stages above on a chunk of rows, and hashes them
cache.py    does that once for each source, and keeps the samples on disk
source.py   the cached samples, fitted to `seq_len`
dataset.py  drives all of the above, and holds out the eval rows
packing.py  samples -> packs, in the order that the seed gives
batches.py  packs -> steps of micro-batches
"""
