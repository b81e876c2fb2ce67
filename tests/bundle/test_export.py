import hashlib
import json
import shutil
from functools import cache
from pathlib import Path
from zipfile import ZipFile

import monai.bundle
import nibabel as nib
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from examples import onnx_inference
from medseg_networks import Predictor, segment
from medseg_networks.bundle.create import create_bundle
from medseg_networks.bundle.export import SUFFIXES, export_bundle
from medseg_networks.bundle.registry import SHIPPED, get_shipped_directory, locate_bundle
from medseg_networks.bundle.train import train_bundle
from medseg_networks.bundle.workflow import run_workflow
from medseg_networks.models.checkpoint import verify_weights
from tests.downloads import make_tumour
from tests.helpers import ORIENTATIONS, assert_user_error, parse_configs, read_voxels

NO_REFINEMENT = {"mirror_axes": [], "min_piece": 0, "check_domain": False}  # steps that the ONNX example omits
RELEASED = json.loads((Path(__file__).parents[1] / "stored/bundle_versions.json").read_text())


@pytest.fixture(scope="module")
def custom_bundle(tmp_path_factory, phantoms):
    data = tmp_path_factory.mktemp("secret_ward")
    for file in phantoms.iterdir():
        shutil.copy(file, data / file.name.replace("phantom", "smith7_"))
    create_bundle(bundle := tmp_path_factory.mktemp("bundles") / "hearts", data, like="rlunet_acdc")
    train_bundle(bundle, epochs=1, steps_per_epoch=2, batch_size=2)
    return bundle


@pytest.mark.parametrize("name", SHIPPED)
def test_a_bundle_that_changes_gets_a_new_version(name):
    directory = get_shipped_directory(name)
    files = [*sorted((directory / "configs").iterdir()), directory / "models/model.pt"]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    version, changelog = (
        json.loads((directory / "configs/metadata.json").read_text())[key] for key in ("version", "changelog")
    )
    assert RELEASED[name].get(version, digest) == digest, "put a new version first in the spec's changelog"
    assert version in RELEASED[name], f'add "{version}": "{digest}" to tests/stored/bundle_versions.json'
    assert RELEASED[name].keys() <= changelog.keys()


@pytest.mark.slow
def test_the_zip_contains_no_local_data_and_runs_and_trains_elsewhere(custom_bundle, phantoms, tmp_path):
    path = export_bundle(custom_bundle, "zip", tmp_path)
    assert (
        path.with_suffix(".zip.sha256").read_text()
        == f"{hashlib.sha256(path.read_bytes()).hexdigest()}  hearts_v0.1.0.zip\n"
    )
    with ZipFile(path) as archive:
        assert {Path(name).parts[:2][1] for name in archive.namelist()} == {"LICENSE", "configs", "docs", "models"}
        assert [name for name in archive.namelist() if "models/" in name] == ["hearts/models/model.pt"]
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"smith7" in (custom_bundle / "configs/train.json").read_bytes()
    assert not any(word in content for word in (b"smith", b"secret_ward", str(tmp_path.parent).encode()))
    assert export_bundle(custom_bundle, "zip", tmp_path / "again.zip").read_bytes() == path.read_bytes()

    scan = phantoms / "phantom0.nii.gz"
    np.testing.assert_array_equal(segment(path, scan).mask, segment(custom_bundle, scan).mask)
    monai.bundle.download(name="hearts", url=path.as_uri(), bundle_dir=tmp_path / "zoo")
    verify_weights(monai.bundle.load("hearts", bundle_dir=tmp_path / "zoo", device="cpu"))
    run_workflow(tmp_path / "zoo/hearts", "train", dataset_dir=phantoms, epochs=1, steps_per_epoch=1, batch_size=2)


@pytest.mark.slow
def test_what_cannot_be_shared_or_opened_is_rejected(custom_bundle, untrained, tmp_path):
    path = export_bundle(custom_bundle, "zip", tmp_path)
    with assert_user_error("exists; remove it"):
        export_bundle(custom_bundle, "zip", tmp_path)
    with assert_user_error("no such weights file"):
        export_bundle(untrained, "onnx", tmp_path)
    path.write_bytes(path.read_bytes()[:-100])
    with assert_user_error("does not have the checksum"):
        locate_bundle(str(path))
    path.with_suffix(".zip.sha256").unlink()
    with assert_user_error("cannot be unpacked"):
        locate_bundle(str(path))
    config = shutil.copytree(custom_bundle, tmp_path / "edited") / "configs/train.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"output_dir": "$os.path.join('/home/me', 'runs')"}))
    with assert_user_error("output_dir contains an absolute path"):
        export_bundle(tmp_path / "edited", "zip", tmp_path)


@pytest.mark.slow
def test_a_shipped_bundle_is_shared_as_it_is_until_it_is_trained_again(custom_bundle, tmp_path):
    with ZipFile(export_bundle(shipped := get_shipped_directory("rlunet_acdc"), "zip", tmp_path)) as archive:
        assert all(archive.read(name) == (shipped.parent / name).read_bytes() for name in archive.namelist())
    run_workflow(
        copy := shutil.copytree(shipped, tmp_path / "mine"),
        "train",
        dataset_dir=parse_configs(custom_bundle, "train")["dataset_dir"],
        epochs=1,
        steps_per_epoch=1,
        batch_size=2,
    )
    directory = locate_bundle(str(export_bundle(copy, "zip", tmp_path)))
    assert "eval_metrics" not in parse_configs(directory, "metadata")
    assert "trained again" in (directory / "docs/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "overlay_text",
    [
        "network_def#width: 8\nroi_size: [32, 32]\nspacing: 4.0",
        "network_def: {_target_: UNet, spatial_dims: 2, in_channels: 1, out_channels: 4, "
        "channels: [4, 8], strides: [2]}",
    ],
    ids=["options", "MONAI network"],
)
def test_a_bundle_trained_with_an_overlay_is_exported_with_it(untrained, phantoms, tmp_path, overlay_text):
    overlay = tmp_path / "mine.yaml"
    overlay.write_text(f"dataset_dir: {phantoms}\nepochs: 1\ntrain#trainer#max_epochs: 1\n{overlay_text}")
    run_workflow(untrained, "train", overlay)
    with assert_user_error("does not fit the network"):
        export_bundle(untrained, "zip", tmp_path)
    paths = {name: export_bundle(untrained, name, tmp_path, str(overlay)) for name in SUFFIXES}

    scan = phantoms / "phantom0.nii.gz"
    predictor = Predictor(paths["zip"], check_domain=False)
    overlay.write_text(overlay_text)
    np.testing.assert_array_equal(
        predictor(scan).mask, segment(untrained, scan, overlay=overlay, check_domain=False).mask
    )
    unpacked = locate_bundle(str(paths["zip"]))
    assert parse_configs(unpacked, "train")["epochs"] == 1
    assert parse_configs(unpacked, "train")["dataset_dir"] is None
    assert "epochs" not in parse_configs(unpacked, "inference")
    window = parse_configs(unpacked, "metadata")["network_data_format#inputs#image#spatial_shape"]
    assert tuple(window) == predictor.inferer.roi_size
    windows = torch.rand(3, 1, *window)
    with torch.no_grad():
        expected = predictor.network(windows)
        torch.testing.assert_close(torch.jit.load(paths["torchscript"])(windows), expected, atol=1e-3, rtol=1e-3)
    (actual,) = onnxruntime.InferenceSession(paths["onnx"]).run(None, {"image": windows.numpy()})
    np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def export_shipped(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exported")
    return cache(lambda name, export_format: export_bundle(get_shipped_directory(name), export_format, directory))


@pytest.mark.slow
@pytest.mark.parametrize("export_format", ["torchscript", "onnx"])
@pytest.mark.parametrize("name", ["rlunet_acdc", "convwin_synapse"])
def test_other_runtimes_give_the_same_mask_at_any_batch_size(export_shipped, name, export_format, phantoms, download):
    path = export_shipped(name, export_format)
    if export_format == "onnx":
        session = onnxruntime.InferenceSession(path)

        def run_exported(windows):
            return torch.from_numpy(session.run(None, {"image": windows.numpy()})[0])
    else:
        file_names = ["inference.json", "interface.json"]
        run_exported, metadata, files = monai.data.load_net_with_metadata(str(path), more_extra_files=file_names)
        assert metadata["name"] == name
        assert "network_def" in json.loads(files["inference.json"])
        assert json.loads(files["interface.json"])["output"]["labels"] == list(SHIPPED[name].labels)
    scan = phantoms / "phantom0.nii.gz" if name == "rlunet_acdc" else next(download("btcv").rglob("img0001*"))
    predictor = Predictor(name, precision="fp32", check_domain=False)
    image = predictor.preprocess({"image": scan})["image"][None]
    inferer = predictor.inferer
    expected = inferer(image, predictor.network)
    assert expected.any()
    for inferer.batch_size in (1, 3):
        assert (inferer(image, run_exported) != expected).sum() <= 1e-4 * expected.count_nonzero()


def assert_similar_masks(actual, expected):
    """The example resamples with another library, so boundaries differ a little."""
    assert expected.any()
    assert 2 * ((actual == expected) & (expected > 0)).sum() / ((actual > 0).sum() + (expected > 0).sum()) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rlunet_acdc", "convwin_synapse", "rlunet_brats"])
def test_the_onnx_example_reproduces_the_mask_of_a_volume(export_shipped, name, real_data, tmp_path):
    options = {"skip_air": False} if name == "convwin_synapse" else {}
    if name == "rlunet_brats":
        options["sequence_order"] = ["t1", "t1ce", "t2", "flair"]
        scan = nib.Nifti1Image(np.stack(make_tumour(1)[0], -1), np.diag([1.5, 1.5, 1.5, 1]))
    elif name == "rlunet_acdc":
        scan = nib.load(next((real_data / "acdc").rglob("patient001_frame01.nii.gz")))
    else:
        scan = nib.load(real_data / "ct_s0327/ct.nii.gz").slicer[::2, ::2, ::4]
    scan.as_reoriented(ORIENTATIONS[29]).to_filename(tmp_path / "scan.nii")
    onnx_inference.main([str(export_shipped(name, "onnx")), str(tmp_path / "scan.nii"), str(tmp_path / "mask.nii")])
    assert_similar_masks(
        read_voxels(tmp_path / "mask.nii"), segment(name, tmp_path / "scan.nii", **NO_REFINEMENT, **options).mask
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file_name", "options"),
    [
        ("rlunet_busi", "busi_sample/benign/benign (2).png", NO_REFINEMENT),
        (
            "convwin_hubmap",
            "hubmap/tiles_16x/images/8242609fa_2red16.png",
            {"mpp": 5, "min_area": 0, "check_domain": False},
        ),
    ],
)
def test_the_onnx_example_reproduces_the_mask_of_an_image(
    export_shipped, name, file_name, options, real_data, tmp_path
):
    paths = [export_shipped(name, "onnx"), real_data / file_name, tmp_path / "mask.png"]
    onnx_inference.main([*map(str, paths), f"--mpp={options.get('mpp', 0)}"])
    assert_similar_masks(np.asarray(Image.open(paths[2])), segment(name, paths[1], **options).mask)
