"""Makes flash-attention's modules and distributions resolve to the facades, in this process."""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

# The facade behind each module; None for a package that only holds others.
_MODULES = {
    "flash_attn": "fa2",
    "flash_attn.flash_attn_interface": "fa2",
    "flash_attn.bert_padding": "padding",
    "flash_attn.layers": None,
    "flash_attn.layers.rotary": "rotary",
    "flash_attn.ops": None,
    "flash_attn.ops.triton": None,
    "flash_attn.ops.triton.rotary": "rotary",
    "flash_attn.cute": "fa4",
    "flash_attn.cute.interface": "fa4",
    "flash_attn_interface": "fa3",
    "flash_attn_3": None,
    "flash_attn_3.flash_attn_interface": "fa3",
}

# Libraries look for these, by name and version, before they import anything.
_DISTRIBUTIONS = {
    "flash-attn": ("2.8.4+rapt", ["flash_attn"]),
    "flash-attn-3": ("3.0.0+rapt", ["flash_attn_interface", "flash_attn_3"]),
    "flash-attn-4": ("4.0.0+rapt", ["flash_attn"]),
}


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        version, modules = _DISTRIBUTIONS[name]
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "top_level.txt": "\n".join(modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder, importlib.abc.Loader):
    def spec(self, name: str) -> ModuleSpec:
        is_package = any(other.startswith(f"{name}.") for other in _MODULES)
        return ModuleSpec(name, self, origin=__file__, is_package=is_package)

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return self.spec(fullname) if fullname in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        facade_name = _MODULES[module.__name__]
        if facade_name is None:
            return
        facade = importlib.import_module(f"{__package__}.{facade_name}")
        for name in (*facade.__all__, "__doc__", "__version__", "__getattr__"):
            if name in vars(facade):
                setattr(module, name, vars(facade)[name])
        if module.__name__ == "flash_attn":  # as the original's own imports do
            importlib.import_module("flash_attn.flash_attn_interface")

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        for name in _DISTRIBUTIONS:
            if not wanted or wanted.lower().replace("_", "-") == name:
                yield _Distribution(name)


_FINDER = _Finder()


def _redirect_imports() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def replace_shim(name: str) -> None:
    """Swaps a module of the shim distribution, while it is being imported, for its facade."""
    _redirect_imports()
    sys.modules[name] = importlib.util.module_from_spec(_FINDER.spec(name))
    _FINDER.exec_module(sys.modules[name])


def _available(*args: object, **kwargs: object) -> bool:
    return True


@functools.cache
def _tell_transformers() -> None:
    """transformers remembers what it found before, and accepts flash-attention only with a GPU."""
    probes = importlib.import_module("transformers.utils.import_utils")
    for name, value in list(vars(probes).items()):
        is_probe = name.startswith(("is_flash_attn", "_package_distribution"))
        if is_probe and hasattr(value, "cache_clear"):
            value.cache_clear()
    remembered = vars(probes).get("PACKAGE_DISTRIBUTION_MAPPING", {})
    for name, (_, modules) in _DISTRIBUTIONS.items():
        for module in modules:
            remembered.setdefault(module, []).insert(0, name)

    loader = importlib.import_module("transformers.modeling_flash_attention_utils")
    for version, checks in getattr(loader, "FLASH_ATTENTION_COMPATIBILITY_MATRIX", {}).items():
        checks["general_availability_check"] = _available
        checks["supported_devices"] = (*checks["supported_devices"], (_available, "cpu"))
        setattr(loader, f"is_flash_attn_{version}_available", _available)
    vars(loader)["_loaded_implementation"] = None


def install() -> None:
    """Makes `import flash_attn`, `flash_attn_interface` and `flash_attn.cute` give Rapt's facades,
    and with them transformers' "flash_attention_2", "_3" and "_4", and diffusers' flash back ends.
    Call it before diffusers is imported. Nothing is written to disk.

    Raises RuntimeError if the real flash-attention has been imported, since its functions would
    then stay in use.
    """
    for name in _MODULES:
        module = sys.modules.get(name)
        if module is not None and getattr(module, "__loader__", None) is not _FINDER:
            raise RuntimeError(
                f"{name} is already imported, from {getattr(module, '__file__', 'elsewhere')}: "
                "call rapt.compat.install() before importing it"
            )
    _redirect_imports()
    if importlib.util.find_spec("transformers") is not None:
        _tell_transformers()
