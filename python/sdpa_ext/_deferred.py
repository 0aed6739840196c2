"""Registers our rules with optional parts of PyTorch, each when the program imports it.

Importing DTensor takes seconds, which a program on one device should not pay.
"""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# A module of PyTorch's, and the module of ours that extends it.
_EXTENSIONS = {
    "torch._functorch.compile_utils": "._partitioner",
    "torch.distributed.tensor": "._sharding",
    "torch.distributed.tensor.experimental": "._ring",
    "torch.utils.flop_counter": "._flops",
}


def _extend(name: str) -> None:
    # The extensions lean on private interfaces. If those move, PyTorch must still import.
    try:
        importlib.import_module(_EXTENSIONS[name], __package__)
    except (ImportError, AttributeError) as error:
        warnings.warn(
            f"sdpa_ext cannot work with {name} in this version of PyTorch: {error}", stacklevel=2
        )


class _ExtendingFinder:
    """Finds a module as the other finders do, and extends it once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _EXTENSIONS:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _ExtendingFinder))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_extend(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # A loader may serve many modules.
                _extend(name)

        spec.loader.exec_module = execute_and_extend  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _ExtendingFinder())
for _name in [name for name in _EXTENSIONS if name in sys.modules]:
    _extend(_name)
