import model.moved  # noqa: F401
