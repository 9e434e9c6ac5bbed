"""A second device, on a machine that has only a CPU, to find tensors that are in the wrong place.

Its tensors are the CPU's, with a mark on their storage. What PyTorch refuses between a GPU and the host
is noted here. It sees calls made from Python outside the backward pass, and no branch for CUDA is taken.
"""

import threading
import traceback
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from finetune.ranks.group import get_device

CARD = torch.device("cpu", 1)
MOVES = {"to", "cpu", "type_as"}
COPIES = {"copy_", "_foreach_copy_"}
INDEXING = {"__getitem__", "__setitem__"}
SHAPED_BY_ANOTHER = {"view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__"}
TAKES_HOST_POSITIONS = {"delta_rule.default"}


def _holds_numbers(value):
    return type(value) in (Tensor, torch.nn.Parameter) and not value.is_meta and value.layout == torch.strided


def _is_on_card(tensor):
    return _holds_numbers(tensor) and getattr(tensor.untyped_storage(), "is_on_card", False)


def _place(result, on_card):
    for tensor in filter(_holds_numbers, tree_leaves(result)):
        tensor.untyped_storage().is_on_card = on_card
    return result


def _destination(name, args, kwargs):
    if name == "cpu":
        return torch.device("cpu")
    for value in (*args[1:], kwargs.get("device")):
        if _holds_numbers(value):
            return CARD if _is_on_card(value) else value.device
        if isinstance(value, str | torch.device):
            return torch.device(value)
    return None


def _move(func, args, kwargs):
    source, destination = args[0], _destination(func.__name__, args, kwargs)
    on_card = _is_on_card(source) if destination is None else destination == CARD
    with_no_index = [torch.device("cpu") if isinstance(x, torch.device) and x == CARD else x for x in args]
    result = func(*with_no_index, **kwargs | ({"device": "cpu"} if kwargs.get("device") == CARD else {}))
    if result is source and on_card != _is_on_card(source):
        result = result.clone()
    return _place(result, on_card)


class OtherDevice(TorchFunctionMode):
    def __init__(self, faults):
        super().__init__()
        self.faults = faults

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in MOVES:
            return _move(func, args, kwargs)
        tensors = list(filter(_holds_numbers, tree_leaves((args, kwargs))))
        on_card = any(map(_is_on_card, tensors))
        if on_card and name == "__get__" and func.__self__.__name__ == "device":
            return CARD
        if on_card:
            self._check(name, args, tensors)
        elif not tensors:
            on_card = torch.utils._device.CURRENT_DEVICE == CARD
        if kwargs.get("device") is not None:
            on_card = torch.device(kwargs["device"]) == CARD
        if on_card and kwargs.get("generator") is not None:
            self._note(f"{name} draws on the card from the host's generator")

        result = func(*args, **kwargs)
        given = {id(tensor.untyped_storage()) for tensor in tensors}
        made = [x for x in tree_leaves(result) if _holds_numbers(x) and id(x.untyped_storage()) not in given]
        if on_card:
            _place(made, True)
        return result

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            self._note("numpy reads the card")
        indexes_the_card = name in INDEXING and _is_on_card(args[0])
        if indexes_the_card or name in COPIES | SHAPED_BY_ANOTHER | TAKES_HOST_POSITIONS:
            return
        if any(tensor.dim() > 0 and not _is_on_card(tensor) for tensor in tensors):
            self._note(f"{name} mixes the card and the host")

    def _note(self, problem):
        callers = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        caller = next(frame for frame in reversed(callers) if "site-packages" not in frame.filename)
        self.faults.add(f"{caller.filename}:{caller.lineno}: {problem}")


@contextmanager
def on_other_device():
    """Gives the set of faults, which fills as the body runs."""
    faults, run_thread = set(), threading.Thread.run

    def get_card():
        return torch.device("cpu", 1)

    def run_watched(thread):
        with OtherDevice(faults):
            run_thread(thread)

    # The function itself is changed, as many modules hold it by name.
    own_code, get_device.__code__ = get_device.__code__, get_card.__code__
    try:
        with mock.patch.object(threading.Thread, "run", run_watched), OtherDevice(faults):
            yield faults
    finally:
        get_device.__code__ = own_code
