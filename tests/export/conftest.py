from tests.export.llama_tools import llama_tools, quick_converter  # noqa: F401
