"""`medseg new`, and what its bundles then do."""

import json
import shutil

import monai.bundle
import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

from medseg_networks import ConvWinUNet, ModelSpace, RLUNet, SliceWindowInferer, load_weights, predict, segment
from medseg_networks.bundle.configs.syntax import escape_text
from medseg_networks.bundle.create import create_bundle, create_paper_bundle
from medseg_networks.bundle.evaluate import evaluate_directories
from medseg_networks.bundle.registry import get_shipped_directory
from medseg_networks.bundle.train import train_bundle
from medseg_networks.models.transfer import transfer_weights
from tests.downloads import write_tumour
from tests.helpers import (
    assert_user_error,
    get_config_paths,
    make_volume,
    parse_configs,
    randomize_parameters,
    read_voxels,
)
from tests.planning.test_validation import HEART, write_study
from tests.slides import make_kidney

BRIEF = {"epochs": 1, "steps_per_epoch": 2, "batch_size": 2}
QUICK = {"epochs": 1, "steps_per_epoch": 60, "batch_size": 8}


def read_report(bundle):
    (run,) = (bundle / "runs").iterdir()
    return json.loads((run / "metrics.json").read_text()), (run / "report.html").read_text()


@pytest.mark.slow
def test_two_cases_with_channels_and_gaps_in_their_values(tmp_path):
    data = tmp_path / "$data #1"
    bundle = tmp_path / "@mine"
    for seed in range(2):
        write_tumour(data, f"case{seed}", 2021, seed)
    create_bundle(bundle, data, names=["core", "$edema", "rim"])
    train_bundle(bundle, **QUICK)
    metrics, page = read_report(bundle)
    assert (list(metrics["summary"]["structures"]), page.count("<polyline")) == (["core", "$edema", "rim"], 2)
    assert metrics["summary"]["mean"]["dice"]["mean"] > 0.7
    predict(bundle, data, data / "out")
    assert np.unique(read_voxels(data / "out/case0_seg.nii.gz")).tolist() == [0, 1, 2, 4]
    assert metrics["cases"][0] in evaluate_directories(data / "out", data, tmp_path / "scores", str(bundle))["cases"]
    for names in ("train", "inference", "train evaluate", "train paper"):
        workflow = monai.bundle.create_workflow(
            config_file=get_config_paths(bundle, names),
            workflow_type=names.split()[0],
            bundle_root=escape_text(str(bundle)),
        )
        assert workflow.check_properties() == []
    files = {"config_file": get_config_paths(bundle, "inference"), "meta_file": get_config_paths(bundle, "metadata")}
    monai.bundle.verify_net_in_out("network_def", **files)


@pytest.mark.usefixtures("mobilenet_file")
@pytest.mark.slow
def test_colour_images_from_a_list(tmp_path):
    for seed in range(3):
        mask = make_kidney(seed, (120, 240))[1][:, 120:]
        colours = np.array([(150, 100, 100), (100, 125, 100)], np.uint8)[mask.astype(int)]  # alike in grey
        Image.fromarray(colours).resize((64, 48)).save(tmp_path / f"{seed}.png")
        Image.fromarray(mask).resize((64, 48)).save(tmp_path / f"drawn{seed}.png")
    (tmp_path / "a.csv").write_text("photo;mask;split\n0.png;drawn0.png;\n1.png;drawn1.png;\n2.png;drawn2.png;val\n")
    create_bundle(bundle := tmp_path / "bundle", tmp_path / "a.csv", network="convwin")
    assert [parse_configs(bundle, "train")[key] for key in ("network_def#stem", "start_from")] == [
        "mobilenet",
        "imagenet",
    ]
    train_bundle(bundle, **QUICK)
    (case,) = read_report(bundle)[0]["cases"]
    assert (case["case"], case["mean_dice"] > 0.7) == ("2", True)
    from_file = segment(bundle, tmp_path / "2.png").mask
    np.testing.assert_array_equal(segment(bundle, np.asarray(Image.open(tmp_path / "2.png"))).mask, from_file)


@pytest.mark.slow
def test_dicom_with_seg_labels_trains_and_is_scored(tmp_path):
    for seed in range(2):
        write_study(tmp_path / f"data/p{seed}", seed, np.diag([2.0, 2, 10, 1]), PatientID=f"id-{seed}x")
    create_bundle(bundle := tmp_path / "bundle", tmp_path / "data", like="rlunet_acdc")
    train_bundle(bundle, **BRIEF)
    assert list(read_report(bundle)[0]["summary"]["structures"]) == HEART[1:]
    predict(bundle, tmp_path / "data", tmp_path / "out")
    assert (
        len(evaluate_directories(tmp_path / "out", tmp_path / "data", tmp_path / "scores", str(bundle))["cases"]) == 2
    )


@pytest.mark.slow
def test_slides_fine_tune(download, tmp_path, capsys):
    create_bundle(bundle := tmp_path / "bundle", download("hubmap"), like="convwin_hubmap", mpp=3)
    assert [parse_configs(bundle, name)["mpp"] for name in ("train", "inference")] == [3, None]
    assert "the first layer has the same channels; the last layer keeps background, label 1." in capsys.readouterr().out
    assert "HuBMAP" in (bundle / "docs/data_license.txt").read_text()
    train_bundle(bundle, **BRIEF)
    assert "precision" in read_report(bundle)[0]["summary"]["mean"]


@pytest.mark.slow
def test_fine_tuning_starts_with_the_sources_scores_for_the_labels_that_it_shares(download, tmp_path, capsys):
    data = shutil.copytree(download("brats"), tmp_path / "data", ignore=shutil.ignore_patterns("BraTS-*"))
    create_bundle(bundle := tmp_path / "bundle", data, like="rlunet_synapse", names=["Spleen", "new", "aorta"])
    assert "keeps background, Spleen, aorta and starts new afresh" in capsys.readouterr().out
    new, old = (
        parse_configs(b, "train").get_parsed_content("network_def").eval()
        for b in (bundle, get_shipped_directory("rlunet_synapse"))
    )
    load_weights(new, parse_configs(bundle, "train").get_parsed_content("start_from"))
    load_weights(old, get_shipped_directory("rlunet_synapse") / "models/model.pt")
    image = torch.rand(1, 12, 64, 64)
    torch.testing.assert_close(
        new(image)[:, [0, 1, 3]], old(image[:, :4].mean(1, True).expand(-1, 5, -1, -1))[:, [0, 7, 1]], atol=0.02, rtol=0
    )


@pytest.mark.parametrize(
    ("kind", "options"), [(RLUNet, {}), (ConvWinUNet, {"outputs": 3}), (RLUNet, {"stem": "mobilenet"})]
)
def test_transfer_between_other_stems_and_heads(kind, options):
    source, target = randomize_parameters(kind(2, 3, width=8, **options)), kind(2, 2, width=8, **options).eval()
    transfer_weights(source, target, torch.eye(2).flip(0), [2, 0], 3)
    image = torch.rand(1, 2, 32, 32)
    torch.testing.assert_close(target(image.flip(1)), source(image)[:, [2, 0]], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("apart", "steps"), [(1.0, (1, 2)), (0.5, (2, 4)), (3.0, (0, 1))])
def test_the_context_is_in_millimetres_and_ends_repeat(apart, steps):
    seen, levels = [], torch.arange(7.0)
    inferer = SliceWindowInferer(ModelSpace(1.0, (0, 10), False, context=[1, 2]), (4, 4), batch_size=3)
    inferer(
        make_volume(levels[None, :, None, None].expand(1, 7, 4, 4), (apart, 1, 1))[None],
        lambda x: seen.append(x) or x.clone(),
    )
    offsets = torch.tensor([0, -steps[0], steps[0], -steps[1], steps[1]])
    torch.testing.assert_close(10 * torch.cat(seen)[:, :, 0, 0], (levels[:, None] + offsets).clamp(0, 6))


def test_training_crops_have_the_inferers_channels(tmp_path):
    write_tumour(tmp_path / "data", "a", 2021, 0)
    for file in (tmp_path / "data/a").glob("*_[tf]*"):  # Each slice of each channel is flat, at a value of its own.
        image = nib.load(file)
        nib.Nifti1Image(
            np.broadcast_to(np.arange(5) ** len(file.name[::3]), image.shape).astype("f4"), image.affine
        ).to_filename(file)
    create_bundle(tmp_path / "bundle", tmp_path / "data")
    part, seen = parse_configs(tmp_path / "bundle", "train", steps_per_epoch=1).get_parsed_content, []
    scan = part("validate#preprocessing")(part("train#dataset").data[0])["image"]
    part("validate#inferer")(scan[None], lambda windows: seen.append(windows) or windows.clone())
    (batch,) = part("train#dataloader")
    distances = torch.cdist(batch["image"].float().amax((2, 3)), torch.cat(seen).amax((2, 3)))
    assert distances.amin(1).max() < 0.01 < distances.amax(1).min()


@pytest.mark.slow
def test_the_paper_form_stands_alone(phantoms, tmp_path):
    create_paper_bundle(tmp_path / "shipped", "rlunet_acdc", phantoms)
    create_bundle(tmp_path / "own", phantoms, network="convwin", paper=True)
    for name, size in {"shipped": 56, "own": 41}.items():
        bundle = tmp_path / name
        assert not (bundle / "models/model.pt").exists()
        network = parse_configs(bundle, "inference").get_parsed_content("network_def")
        assert sum(parameter.numel() for parameter in network.parameters()) // 10**6 == size
        assert parse_configs(bundle, "metadata")["network_data_format#inputs#image#spatial_shape"] == [224, 224]
        (small := tmp_path / "small.yaml").write_text("network_def#width: 8\nstart_from: null")
        train_bundle(bundle, small, **BRIEF)
        assert segment(bundle, phantoms / "phantom0.nii.gz", overlay=small).mask.ndim == 3


def test_nothing_is_overwritten_and_an_error_leaves_nothing(phantoms, tmp_path):
    (tmp_path / "mine.txt").touch()
    for directory, options, message in [
        (tmp_path, {}, "is never overwritten"),
        (tmp_path / "a", {"names": ["only one"]}, "5 error"),
        (tmp_path / "a", {"names": ["a", "A", "b"]}, "must be different names"),
        (tmp_path / "a", {"like": "rlunet_acdc", "size": "large"}, "--like decides"),
    ]:
        with assert_user_error(message):
            create_bundle(directory, phantoms, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
