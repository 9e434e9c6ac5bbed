from pkgutil import extend_path

import model.moved  # noqa: F401

# An installed package hides a user's folder `model/` that has no __init__.py. This lets its files be found.
__path__ = extend_path(__path__, __name__)
