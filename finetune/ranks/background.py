"""A job, such as writing a checkpoint, that every rank runs beside the loop."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch


class BackgroundThread(threading.Thread):
    """Its messages have a group of their own, so they cannot cross the loop's."""


def in_background(job: Callable[[], None], device: torch.device) -> Future[None]:
    """Every rank starts the same job, one job at a time. It may talk to the other ranks."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)  # a new thread starts on GPU 0
            job()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    BackgroundThread(target=run, daemon=True).start()
    return outcome
