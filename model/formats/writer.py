"""Goes once nothing imports it."""

from .adapters import merged_reader, write_native_adapter  # noqa: F401
from .hf import config_from_args, write_hf_model  # noqa: F401
from .native import params_from_args, write_native_model  # noqa: F401
