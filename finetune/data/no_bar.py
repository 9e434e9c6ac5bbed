"""A progress bar that shows nothing, for huggingface_hub."""

from typing import Any

from tqdm.auto import tqdm


class NoBar(tqdm):
    """For the small files, which are looked up at every start."""

    def __init__(self, *args: Any, name: str = "", **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)
