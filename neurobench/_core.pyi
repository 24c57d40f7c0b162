"""The Rust kernels, which each folder of `rust_src/` exports. `kernels.fast_forms` reads their signatures."""

from typing import Any

def __getattr__(name: str) -> Any: ...
