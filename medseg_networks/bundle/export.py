"""`medseg export`: a bundle as a zip, or its network as TorchScript or ONNX."""

import json
import warnings
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from monai.data import save_net_with_metadata
from torch import Tensor, nn

from medseg_networks.bundle.archives import get_checksum_path, write_archive
from medseg_networks.bundle.interface import describe_interface
from medseg_networks.bundle.options import check_options
from medseg_networks.bundle.sharing import collect_shareable_files
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.errors import MedsegError, check_choice, format_error, unwrap_user_errors
from medseg_networks.models.checkpoint import get_training_settings, load_weights
from medseg_networks.nets.slabs import adapt_to_windows
from medseg_networks.utils.files import write_file

SUFFIXES = {"zip": ".zip", "torchscript": ".ts", "onnx": ".onnx"}


class _WindowNetwork(nn.Module):
    """A network as the inferer calls it, which applies a 2D network to each slice of a slab."""

    def __init__(self, network: nn.Module, dimension_count: int) -> None:
        super().__init__()
        self.network = network
        self.dimension_count = dimension_count

    def forward(self, image: Tensor) -> Tensor:
        return adapt_to_windows(self.network, self.dimension_count)(image)


def _serialize_torchscript(
    network: nn.Module, metadata: dict[str, Any], extra_files: dict[str, bytes], file_name: str
) -> bytes:
    """Embed the configs as `ckpt_export` does. Deploy finds them under the file's name, so that must be final."""
    try:
        script = torch.jit.script(network)
    except (RuntimeError, torch.jit.frontend.FrontendError) as error:
        raise MedsegError(
            f"network_def cannot be compiled to TorchScript ({format_error(error)[:200]}); use --format onnx"
        ) from error
    with TemporaryDirectory() as directory:
        path = Path(directory, file_name)
        save_net_with_metadata(script, str(path), False, meta_values=metadata, more_extra_files=extra_files)
        return path.read_bytes()


def _serialize_onnx(network: nn.Module, metadata: dict[str, Any], interface: dict[str, Any]) -> bytes:
    if not find_spec("onnx"):
        raise MedsegError("--format onnx requires the package onnx: pip install onnx")
    import onnx

    window = interface["input"]["window"]
    content = BytesIO()
    torch.onnx.export(
        _WindowNetwork(network, len(window)).eval(),
        (torch.zeros(2, len(interface["input"]["channels"]), *window),),
        content,  # type: ignore[arg-type]
        dynamo=False,
        input_names=["image"],
        output_names=["pred"],
        dynamic_axes={"image": {0: "batch"}, "pred": {0: "batch"}},
    )
    model = onnx.load_model_from_string(content.getvalue())
    properties = {"metadata": metadata, "trained_with": get_training_settings(network), "interface": interface}
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in properties.items()})
    return model.SerializeToString()


def _resolve_output_path(output: Path, stem: str, suffix: str) -> Path:
    path = output if output.suffix == suffix else output / f"{stem}{suffix}"
    if path.exists() or get_checksum_path(path).exists():
        raise MedsegError(f"{path}: exists; remove it, or give the bundle a new version in configs/metadata.json")
    return path


def _load_network(bundle: Path, files: dict[str, bytes]) -> tuple[nn.Module, dict[str, Any]]:
    """Return the verified network and its interface, from the `inference.json` among `files`."""
    with TemporaryDirectory() as directory, unwrap_user_errors():
        overlay = Path(directory, "inference.json")
        overlay.write_bytes(files["configs/inference.json"])
        workflow = build_workflow(bundle, "inference", overlay, logs=False, device="cpu")
        check_options(workflow)
        get_entry = workflow.parser.get_parsed_content
        network = get_entry("network").eval()
        load_weights(network, bundle / "models/model.pt")
        get_entry("inferer").wrap_network(network, bundle)  # Rejects weights that were trained with other settings.
        return network, describe_interface(get_entry)


def export_bundle(bundle: Path, export_format: str, output: Path, overlay: str = "") -> Path:
    """Export a trained bundle, after verifying that its weights fit the exported configs.

    Args:
        bundle: The bundle's directory.
        export_format: A key of `SUFFIXES`.
        output: The file, if it has the format's suffix; otherwise the directory for `<name>_v<version>`.
        overlay: The JSON or YAML file that the bundle was trained with, if any.

    Returns:
        The path of the new file. An existing file is never replaced.
    """
    check_choice("--format", export_format, tuple(SUFFIXES))
    files = collect_shareable_files(bundle, overlay)
    network, interface = _load_network(bundle, files)
    metadata = json.loads(files["configs/metadata.json"])
    path = _resolve_output_path(output, f"{bundle.name}_v{metadata['version']}", SUFFIXES[export_format])
    with warnings.catch_warnings(action="ignore"):  # Both exporters emit long deprecation warnings.
        if export_format == "zip":
            write_archive(path, bundle.name, files)
        elif export_format == "onnx":
            write_file(path, _serialize_onnx(network, metadata, interface))
        else:
            extra_files = {
                "inference.json": files["configs/inference.json"],
                "interface.json": json.dumps(interface).encode(),
            }
            write_file(path, _serialize_torchscript(network, metadata, extra_files, path.name))
    return path
