"""Refuses to load an extension that was built for another torch.

The package imports this module before `_C`, which would otherwise fail with an undefined symbol.
"""

from pathlib import Path

import torch

REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir ."


def _binary_interface(version: str) -> tuple[list[str], str]:
    """Major and minor version, and the variant, such as "cu130" or "cpu"."""
    release, _, variant = version.partition("+")
    return release.split(".")[:2], variant


def check(record: Path, running: str) -> None:
    """Raises ImportError unless `record`, written by the build, names a torch like `running`."""
    if not record.exists():
        raise ImportError(
            f"{record.parent} holds sdpa_ext's source but no compiled extension. "
            "In the source folder, run: pip install ."
        )
    built = record.read_text().strip()
    if _binary_interface(built) != _binary_interface(running):
        raise ImportError(
            f"sdpa_ext was built for torch {built}, but torch {running} is installed. "
            f"In sdpa_ext's source folder, run: {REBUILD}"
        )


check(Path(__file__).with_name("_torch_version.txt"), str(torch.__version__))
