"""The commands that list, describe and export bundles."""

from pathlib import Path

from medseg_networks.bundle.description import describe_bundle, format_labels
from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory, locate_bundle


def list_bundles() -> None:
    """List the shipped bundles: what each segments, and its directory for `monai.bundle run`."""
    for name, spec in SHIPPED.items():
        print(f"{name} {spec.version}")
        print(f"  {spec.summary}")
        print(f"  labels: {format_labels(spec.labels, spec.mask_values)}")
        print(f"  directory: {get_shipped_directory(name)}")


def print_info(bundle: str) -> None:
    """Show a bundle's labels, expected input, scores and terms of use.

    Args:
        bundle: A name from `medseg list`, a bundle directory or a zip.
    """
    print(describe_bundle(locate_bundle(bundle)))


def export(bundle: str, *, format: str = "zip", output: str = ".", overlay: str = "") -> None:
    """Write a trained bundle as a zip to share, or its network for other runtimes.

    Args:
        bundle: A name from `medseg list`, a bundle directory or a zip.
        format: zip (with a checksum, and without local paths, case names and runs), torchscript or onnx.
        output: The directory for <name>_v<version>, or the file.
        overlay: The JSON or YAML file that the bundle was trained with. It is merged into the exported configs.
    """
    from medseg_networks.bundle.export import export_bundle

    print("wrote", export_bundle(locate_bundle(bundle), format, Path(output), overlay))
