"""The real MONAI Label server, started by `medseg label` and used over HTTP as 3D Slicer and QuPath use it."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from io import BytesIO
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
import psutil
import pytest
import requests
import shapely
import torch
from PIL import Image

from medseg_networks import predict, save_weights, segment
from medseg_networks.bundle.create import create_bundle
from medseg_networks.bundle.registry import SHIPPED
from medseg_networks.bundle.train import train_bundle
from medseg_networks.demo.phantoms import make_phantom
from medseg_networks.io.formats import read_label, read_scan
from tests.downloads import make_abdomen, make_tumour
from tests.helpers import ORIENTATIONS, make_oblique_affine, save_nifti
from tests.slides import make_kidney, write_slide

ORDER = ["flair", "t1", "t1ce", "t2"]
STUDY = {
    "rlunet_synapse": "ct.nii.gz",
    "convwin_synapse": "ct.nii.gz",
    "rlunet_acdc": "heart.nii.gz",
    "rlunet_brats": "brain.nii.gz",
    "rlunet_busi": "breast.png",
    "hearts": "heart.nii.gz",
}


def write_studies(directory, download):
    def write_reoriented(name, voxels, spacing, order):
        image = nib.Nifti1Image(voxels, make_oblique_affine(spacing, (20, 10))).as_reoriented(ORIENTATIONS[order])
        image.to_filename(directory / f"{name}.nii.gz")

    write_reoriented(
        "ct", np.pad(make_abdomen(1)[0], ((9, 20), (9, 9), (0, 0)), constant_values=-1000), (3, 3.5, 5), 29
    )
    write_reoriented("heart", np.asarray(make_phantom(100)[0].dataobj), (2, 2.2, 10), 13)
    write_reoriented("brain", np.stack([make_tumour(1)[0][at] for at in (3, 0, 1, 2)], -1), (1.5, 1.5, 1.5), 42)
    shutil.copy(download("busi") / "Dataset_BUSI_with_GT/benign/benign (2).png", directory / "breast.png")
    for seed in range(2):
        make_phantom(seed)[0].to_filename(directory / f"case {seed}.nii.gz")


class Client(requests.Session):
    def __init__(self, port, studies, workspace):
        super().__init__()
        self.trust_env = False
        self.port = port
        self.studies = studies
        self.workspace = workspace

    def request(self, method, url, **options):
        return super().request(method, f"http://127.0.0.1:{self.port}{url}", timeout=300, **options)

    def request_inference(self, model, study, **params):
        query = {"image": study.split(".")[0], "output": "image"}
        return self.post(f"/infer/{model}", params=query, data={"params": json.dumps(params)})

    def request_mask(self, model, study, **params):
        response = self.request_inference(model, study, **params)
        assert response.ok, response.text
        (path := self.workspace / f"response{params.get('result_extension') or study[study.index('.') :]}").write_bytes(
            response.content
        )
        return read_label(path).align_to(read_scan(self.studies / study, cine=True))


@pytest.fixture(scope="module")
def slide_bundle(tmp_path_factory, download):
    """The shipped slide bundle, fine-tuned until it finds the generated glomeruli."""
    create_bundle(bundle := tmp_path_factory.mktemp("own") / "discs", download("hubmap"), like="convwin_hubmap")
    train_bundle(bundle, epochs=1, steps_per_epoch=40, batch_size=2, learning_rate=0.005)
    return bundle


@pytest.fixture(scope="module")
def server(tmp_path_factory, download, custom_bundle, slide_bundle, offline, medseg_in):
    directory = tmp_path_factory.mktemp("label")
    (studies := directory / "studies").mkdir()
    write_studies(studies, download)
    write_slide(studies / "slide.tif", make_kidney(9, (700, 1300), 36)[0], 1.5, (1, 2), tile=(128, 128))
    served_copy = shutil.copytree(custom_bundle, directory / "hearts")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        medseg_in("label"),
        "label",
        *SHIPPED,
        served_copy,
        slide_bundle,
        "--studies",
        studies,
        "--port",
        str(port),
    ]
    command += ["--check-domain", "False"]  # The scans are generated.
    with (directory / "log.txt").open("w") as log:
        options = {"cwd": directory, "env": offline, "stdout": log, "stderr": log}
        process = psutil.Popen([*command, "--sequence-order", ",".join(ORDER)], **options)
    client = Client(port, studies, directory / "medseg_label")
    client.process = process
    client.custom_bundle = served_copy
    try:
        while process.poll() is None:
            with suppress(requests.ConnectionError):
                client.get("/info/")
                break
            time.sleep(0.3)
        assert process.poll() is None, (directory / "log.txt").read_text()
        yield client
    finally:
        with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
            for each in (*process.children(recursive=True), process):
                each.kill()


def test_info_lists_the_labels_to_this_machines_programs_alone(server):
    models = server.get("/info/").json()["models"]
    for name, task in SHIPPED.items():
        assert models[name]["labels"] == {label: value for value, label in enumerate(task.labels) if value}
    assert models["hearts"]["labels"] == {"rv": 1, "wall": 2, "lv": 3}
    assert {link.laddr.ip for link in server.process.net_connections() if link.status == "LISTEN"} == {"127.0.0.1"}
    for headers in ({"Origin": "https://example.org"}, {"Host": "example.org"}):
        assert server.get("/datastore/", headers=headers).status_code == 403


@pytest.mark.parametrize("model", STUDY)
def test_infer_gives_the_mask_of_medseg_predict(server, model, tmp_path):
    options = {"sequence_order": ORDER} if model == "rlunet_brats" else {}
    options["check_domain"] = False
    (record,) = predict(
        server.custom_bundle if model == "hearts" else model, server.studies / STUDY[model], tmp_path, **options
    )
    expected = read_label(tmp_path / record["outputs"][0]).voxels
    assert 0 < np.count_nonzero(expected) < expected.size
    np.testing.assert_array_equal(server.request_mask(model, STUDY[model]), expected)
    if model != "rlunet_busi":
        np.testing.assert_array_equal(server.request_mask(model, STUDY[model], result_extension=".nrrd"), expected)


def test_a_user_error_reaches_the_client(server):
    response = server.request_inference("rlunet_acdc", "ct")
    assert (response.status_code, "like a CT" in response.json()["detail"]) == (422, True)


@pytest.mark.parametrize("output", ["json", "asap"])
def test_a_slides_contours_lie_on_its_objects_and_are_not_cut_into_tiles(server, output):
    region = {"location": [300, 100], "size": [800, 500], "tile_size": [128, 128]}
    response = server.post("/infer/wsi/discs", params={"image": "slide", "output": output}, json=region)
    assert response.ok, response.text
    if output == "json":
        (contours,) = (element["contours"] for element in response.json()["annotations"][0]["annotation"]["elements"])
    else:
        drawn = ElementTree.fromstring(response.content).iter("Annotation")
        contours = [
            [(float(p.get("X")), float(p.get("Y"))) for p in annotation.iter("Coordinate")] for annotation in drawn
        ]
    y, x = np.indices((700, 1300)) + 0.5
    found = shapely.contains_xy(shapely.union_all([shapely.Polygon(contour) for contour in contours]), x, y)
    truth = make_kidney(9, (700, 1300), 36)[1] & (abs(x - 700) < 400) & (abs(y - 350) < 250)
    assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) > 0.9
    assert not any(np.isin(np.array(contour)[:, 0], [428, 556, 684]).sum() > 2 for contour in contours)


def test_the_shipped_slide_bundle_takes_an_uploaded_region(server, real_data, tmp_path):
    tile = Image.open(real_data / "hubmap/tiles_16x/images/8242609fa_1red16.png").convert("RGB")
    tile.save(png := BytesIO(), "PNG")
    request = {"wsi": json.dumps({"size": [0, 0], "params": {"mpp": 10}})}
    files = {"file": ("region.png", png.getvalue())}
    response = server.post("/infer/wsi_v2/convwin_hubmap", params={"output": "json"}, data=request, files=files)
    (element,) = response.json()["annotations"][0]["annotation"]["elements"]
    (row,) = segment("convwin_hubmap", np.asarray(tile), mpp=10, check_domain=False).sizes
    assert (element["label"], len(element["contours"])) == ("glomerulus", row["count"])
    assert row["count"]


@pytest.mark.parametrize("model", ["rlunet_acdc", "hearts"])
def test_two_submitted_labels_fine_tune_the_next_infer_and_the_old_weights_are_kept(server, model, tmp_path):
    bundle = server.custom_bundle if model == "hearts" else server.workspace / "model" / model
    names = SHIPPED["rlunet_acdc"].labels[1:] if model == "rlunet_acdc" else ("rv", "wall", "lv")
    config = json.loads((bundle / "configs/train.json").read_text())
    (bundle / "configs/train.json").write_text(json.dumps(config | {"steps_per_epoch": 80, "batch_size": 4}))
    for seed in range(2):  # Slicer's list has another model's segment first, and these in another order.
        label = make_phantom(seed)[1]
        path = save_nifti(
            tmp_path / "label.nii.gz", np.array([0, 4, 2, 3], np.uint8)[np.asarray(label.dataobj)], label.affine
        )
        info = [{"name": name, "idx": idx} for name, idx in zip(("liver", *names), (1, 4, 2, 3), strict=True)]
        sent = {"params": {"image": f"case {seed}"}, "data": {"params": json.dumps({"label_info": info})}}
        assert server.put("/datastore/label", files={"label": (path.name, path.read_bytes())}, **sent).ok
    old = (bundle / "models/model.pt").read_bytes()
    before = server.request_mask(model, "case 0.nii.gz")
    assert server.post(f"/train/{model}", json={"max_epochs": 1, "run_id": ""}).ok
    while (status := server.get("/train/").json())["status"] in ("SUBMITTED", "RUNNING"):
        time.sleep(0.5)
    assert status["status"] == "DONE", "\n".join(status["details"])
    assert old in [file.read_bytes() for file in (bundle / "models/previous").iterdir()]
    after = server.request_mask(model, "case 0.nii.gz")
    truth = np.asarray(make_phantom(0)[1].dataobj)
    np.testing.assert_array_equal(after, segment(bundle, server.studies / "case 0.nii.gz", check_domain=False).mask)
    assert (after != truth).sum() < min((before != truth).sum(), 0.3 * np.count_nonzero(truth))


def test_a_mismatched_checkpoint_is_an_error(server):
    weights = server.workspace / "model/convwin_synapse/models/model.pt"
    state = torch.load(weights)
    torch.save({name: value for name, value in state.items() if "decoder" not in name}, weights)
    assert "does not fit the network" in server.request_inference("convwin_synapse", "ct").json()["detail"]
    save_weights(torch.nn.Linear(2, 2), weights)
    assert server.request_inference("convwin_synapse", "ct").status_code == 422
