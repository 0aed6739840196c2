"""Refuses to load an extension that was built for another torch.

The package imports this module before `_C`, which would otherwise fail with an undefined symbol.
"""

from pathlib import Path

import torch

REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir ."


def check(record: Path, version: str, has_cuda: bool) -> None:
    """Raises ImportError unless the build that wrote `record` can load into the given torch.

    The record holds the version of torch, then any CUDA architectures that were built.
    """
    if not record.exists():
        raise ImportError(
            f"{record.parent} holds sdpa_ext's source but no compiled extension. "
            "In the source folder, run: pip install ."
        )
    built, *architectures = record.read_text().split()
    if built.split(".")[:2] != version.split(".")[:2] or (architectures and not has_cuda):
        raise ImportError(
            f"sdpa_ext was built for torch {built}, but torch {version} is installed. "
            f"In sdpa_ext's source folder, run: {REBUILD}"
        )


check(
    Path(__file__).with_name("_torch_version.txt"),
    str(torch.__version__),
    has_cuda=torch.version.cuda is not None,
)
