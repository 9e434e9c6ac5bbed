"""Images in conversations. Between the tokenizer and the engine, an image is only token ids.

pictures.py  a file, bytes or a Pillow image -> a `Picture`, and its pixels as a person sees them
families.py  how each family sizes an image, and the tokens that it writes for one
markers.py   a picture -> token ids that come from its bytes, and back
tower.py     a picture -> the vision tower's rows, which replace those ids' embeddings
"""
