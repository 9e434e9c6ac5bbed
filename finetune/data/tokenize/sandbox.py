"""Jinja's sandbox, with limits on time and size. A template is a program that comes with a download.

The template checks the limits itself, through a filter that we put into its syntax tree. A timer's signal
would not do: only the main thread gets it, and not in the middle of one huge allocation.
"""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

# Limits for one render. Real templates take milliseconds, and build a few times their conversation's size.
MAX_SECONDS = 5
MAX_LENGTH = 100_000_000  # characters of one text
MAX_BYTES = 1_000_000_000  # total size of all the values that it builds
MAX_DIGITS = 10_000
CHECK_INTERVAL = 0.05  # seconds

# Filters and string methods whose result can be far larger than their input.
WIDENING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round"}  # an argument sets the size
INDENTING = {"indent", "expandtabs", "wordwrap", "tojson"}  # may add an argument's width for each character
GROWING = WIDENING | INDENTING | {"replace", "join", "format"}
DICT_ATTRIBUTES = frozenset(dir(dict))


class LimitError(Exception):
    """A template exceeded a limit. The message completes the sentence "The chat template ..."."""


class Meter(threading.local):
    """The memory and CPU time that this thread's current render has used."""

    bytes = 0
    next_check = 0.0  # reading the CPU time costs a system call, so it is read only every CHECK_INTERVAL
    cpu_limit: float | None = None

    def check_time(self) -> None:
        """Counts CPU time, so that a busy or suspended machine changes nothing."""
        self.next_check = time.monotonic() + CHECK_INTERVAL
        if self.cpu_limit is None:
            self.cpu_limit = time.thread_time() + MAX_SECONDS
        elif time.thread_time() > self.cpu_limit:
            raise LimitError(f"runs for more than the limit of {MAX_SECONDS} seconds")


METER = Meter()


def render_limited(template: jinja2.Template, *args: Any, **variables: Any) -> str:
    METER.bytes = 0
    METER.next_check = time.monotonic() + CHECK_INTERVAL
    METER.cpu_limit = None
    try:
        return template.render(*args, **variables)
    except RecursionError:
        raise LimitError(f"nests more than the limit of {sys.getrecursionlimit():,} calls") from None


@jinja2.pass_context  # stops Jinja from constant-folding this filter at compile time
def _timed(context: Context, value: Any) -> Any:
    if time.monotonic() > METER.next_check:
        METER.check_time()
    return value


@jinja2.pass_context
def _metered(context: Context | None, value: Any) -> Any:
    size = sys.getsizeof(value)
    METER.bytes += size
    if size > MAX_LENGTH and isinstance(value, str):
        _check_length(len(value))
    if METER.bytes > MAX_BYTES:
        raise LimitError(f"builds more than the limit of {MAX_BYTES:,} bytes")
    if time.monotonic() > METER.next_check:
        METER.check_time()
    return value


@jinja2.pass_context
def _measured(context: Context, value: Any) -> Any:
    """Limits a container's printed length: `[x, x]` is small in memory, but prints `x` twice."""
    _check_length(_printed_length(value))
    return value


def _printed_length(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return len(value) + sum(map(_printed_length, _metered(None, value)))
    return 1


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise LimitError(f"builds a text or list longer than the limit of {MAX_LENGTH:,} characters")


def _check_growth(name: str, subject: Any, arguments: list[Any]) -> None:
    """Refuses a filter or a string method whose result would be too long, before it allocates."""
    widths = [len(value) if isinstance(value, str) else value for value in arguments]
    width = max((value for value in widths if isinstance(value, int)), default=0)
    if name in WIDENING:
        _check_length(width * 100)  # stricter: no real width nears a million, and list items are large
    elif name in INDENTING and width:
        _check_length(_printed_length(subject) * width)
    elif name == "replace" and len(arguments) > 1:
        _check_length(str(subject).count(str(arguments[0])) * len(str(arguments[1])))
    elif name == "join":
        _check_length(_printed_length(subject) + len(subject) * width)
    elif name == "format":
        widths = re.findall(r"[%:][^%{}\s\d]{0,4}(\d+)", str(subject))
        _check_length(sum(map(int, widths)) + str(subject).count("*") * width)


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes some filters a context first

    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        subject, *arguments = args[first:]
        if name == "join":
            subject = list(subject)
        _check_growth(name, subject, [*arguments, *kwargs.values()])
        return function(*args[:first], subject, *arguments, **kwargs)

    return limited


class AddMeters(NodeTransformer):
    """Rewrites a template's syntax tree to check the limits on each loop iteration and each value built."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_through("timed", nodes.Const(None))))
            node.test = node.test and _through("timed", node.test)
        elif isinstance(node, nodes.Concat):  # `~` joins all its operands at once
            node.nodes = [_through("metered", operand) for operand in node.nodes]
        elif isinstance(node, nodes.Filter | nodes.Call) or (
            isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        ):
            return _through("metered", node)
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple):
            variables = sum(name.ctx == "load" for name in node.find_all(nodes.Name))
            return _through("measured", node) if variables > 1 else node
        return node

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        """Meters a sum, but not the inner one of `a + 'b' + c`: meters are much of a render's cost."""
        inner = node.left
        self.generic_visit(node)
        if isinstance(inner, nodes.Add) and nodes.Const in (type(inner.left), type(inner.right)):
            node.left = inner
        return _through("metered", node)

    def visit_CallBlock(self, node: nodes.CallBlock) -> nodes.Node:
        self.generic_visit(node)
        node.call = node.call.node  # type: ignore[assignment]  # Jinja needs the bare call here
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None)


class LimitedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]  # one call to it could generate unlimited filler text
        self.filters |= filters | {"timed": _timed, "metered": _metered, "measured": _measured}
        for name in GROWING & self.filters.keys():
            self.filters[name] = _limited_filter(name, self.filters[name])

    def limited_template(self, source: str) -> jinja2.Template:
        """Compiles `source` with the limit checks added. Render the result with `render_limited`."""
        tree = AddMeters().visit(self.parse(source))
        template = self.from_string(tree.set_environment(self).set_lineno(1))
        template.globals = dict(template.globals)  # each render copies them, which is slow from a ChainMap
        return template

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins the output of a template, a macro or a block."""
        kept = []
        length = 0
        for piece in pieces:
            kept.append(piece)
            length += len(piece)
            if length > MAX_LENGTH:
                break
        _check_length(length)
        return "".join(kept)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            if isinstance(left, str):
                _check_growth("format", left, list(right) if isinstance(right, tuple) else [right])
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits * 3 > MAX_DIGITS * 10:  # ten bits make three digits
                raise LimitError(f"computes a number longer than the limit of {MAX_DIGITS:,} digits")
        elif isinstance(right, int):
            _check_length(_printed_length(left) * right)
        elif isinstance(left, int):
            _check_length(_printed_length(right) * left)
        return _metered(context, super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        text = getattr(function, "__self__", None)
        if isinstance(text, str) and function.__name__ == "join" and args:
            args = (list(args[0]), *args[1:])
            _check_growth("join", args[0], [text])
        elif isinstance(text, str) and function.__name__ in GROWING:
            _check_growth(function.__name__, text, [*args, *kwargs.values()])
        return super().call(context, function, *args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        wrapper = super().wrap_str_format(value)
        if wrapper:
            _check_growth("format", value.__self__, [])
        return wrapper

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A fast path for `message.role`, which Jinja resolves by raising and catching an exception."""
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)
