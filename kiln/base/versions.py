"""The versions of installed packages, found without importing them."""

from importlib import metadata


def package_version(name: str) -> str:
    """Also finds one that is published under another name, as `onnxruntime` is in `onnxruntime-gpu`."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        if providers := metadata.packages_distributions().get(name):
            return metadata.version(providers[0])
        raise
