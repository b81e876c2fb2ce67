"""The layouts that users bring, by the names of their files alone."""

import json
from pathlib import Path

import pytest

from medseg_networks import find_images
from medseg_networks.datasets.channels import infer_channels
from medseg_networks.datasets.custom import discover_dataset, name_cases
from medseg_networks.datasets.layouts import CustomLayout
from medseg_networks.io.formats import to_paths
from tests.helpers import assert_user_error, create_files

# A scan's files, its label, the channels, and the case's name, for the cases 1 and 12.
LAYOUTS = [
    ("images/a{}.nii.gz", "labels/a{}.nii.gz", "", "a{}"),
    ("Images/A{}.nrrd", "Masks/a{}.nii.gz", "", "A{}"),
    ("a{}.mha", "a{}_seg.mha", "", "a{}"),
    ("a{}_image.nii", "a{}_label.nii", "", "a{}_image"),
    ("volume-{}.nii", "segmentation-{}.nii", "", "volume-{}"),
    ("img/img{}.nii", "label/label{}.nii", "", "img{}"),
    ("train/a{}.png", "train_masks/a{}.png", "", "a{}"),
    ("With_GT/x/a ({}).png", "With_GT/x/a ({})_mask.png", "", "a ({})"),
    ("imagesTr/seg_{}_0000.nii.gz", "labelsTr/seg_{}.nii.gz", "0000", "seg_{}"),
    ("imagesTr/a{0}_0000.nii imagesTr/a{0}_0001.nii", "labelsTr/a{}.nii", "0000 0001", "a{}"),
    ("p{}/imaging.nii.gz", "p{}/segmentation.nii.gz", "imaging", "p{}"),
    ("p{}/ct.nii.gz", "p{}/liver_mask.nii.gz", "ct", "p{}"),
    ("p{0}/T1.nii p{0}/T1_post.nii", "p{}/gt.nii", "t1 t1_post", "p{}"),
    ("p{0}/p{0}-t1n.nii p{0}/p{0}-t2f.nii", "p{0}/p{0}-seg.nii", "t1n t2f", "p{}"),
    ("p{}/images/ct.nii", "p{}/labels/ct.nii", "ct", "p{}"),
    ("site{}/images/a.nii", "site{}/labels/a.nii", "a", "site{}"),
]


@pytest.mark.parametrize(("scan", "label", "channels", "case"), LAYOUTS)
def test_labels_find_their_scans_and_prediction_gives_the_same_cases(tmp_path, scan, label, channels, case):
    expected = {
        label.format(number): scan.format(number).split(" ") if "(" not in scan else [scan.format(number)]
        for number in (1, 12)
    }
    create_files(tmp_path, *expected, *(file for files in expected.values() for file in files), "notes.txt", "._a1.nii")
    dataset = discover_dataset(tmp_path)
    assert (dataset.errors, dataset.warnings) == ([], [])
    assert {c["label"]: to_paths(c["image"]) for c in dataset.cases} == {
        str(tmp_path / name): [tmp_path / file for file in files] for name, files in expected.items()
    }
    assert infer_channels(dataset.cases) == tuple(channels.split())
    layout = {"channels": channels.split(), "pictures": scan.endswith(".png")}
    predicted = {c["case"]: c["image"] for c in find_images(tmp_path, layout=layout) if "image" in c}
    assert predicted == {c["case"]: c["image"] for c in name_cases(dataset, CustomLayout(**layout))}
    assert set(predicted) == {case.format(1), case.format(12)}


def test_what_is_unpaired_is_named_and_nothing_is_paired_by_guess(tmp_path):
    create_files(tmp_path, "imagesTr/a.nii", "imagesTr/b.nii", "imagesTr/d.nii", "labelsTr/a.nii", "labelsTr/c.nii")
    create_files(tmp_path, "imagesTs/e.nii", "imagesTs/f.nii", "labelsTs/f.nii")
    dataset = discover_dataset(tmp_path)
    assert [(Path(case["image"]).name, case.subset) for case in dataset.cases] == [("a.nii", ""), ("f.nii", "test")]
    assert [Path(line.partition(":")[0]).name for line in dataset.warnings] == ["c.nii", "b.nii", "d.nii"]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", "image,label,patient,split\nä 1.nii,m/1.nii,7,train\n2.nii,m/2.nii,8,val\n", "utf-8"),
        (
            "a.csv",
            "Scans\r\n\r\nPatient; Scan; Mask; Age; Set\r\n"
            "7;ä 1.nii;m\\1.nii;3;Train\r\n8;2.nii;m\\2.nii;4;Valid\r\n;;;;\r\n",
            "utf-8-sig",
        ),
        (
            "a.txt",
            'subject\tct\tlabel_name\tlabel\tsplit\n7\t"ä 1.nii"\tliver\tm/1.nii\ttr\n8\t2.nii\tliver\tm/2.nii\tva\n',
            "utf-16",
        ),
        (
            "a.json",
            json.dumps(
                {
                    "training": [{"image": "ä 1.nii", "label": "m/1.nii", "patient": 7}],
                    "validation": [{"image": ["2.nii"], "label": "./m/2.nii", "patient": 8}],
                }
            ),
            "utf-8",
        ),
    ],
)
def test_a_list_as_people_save_it(tmp_path, name, text, encoding):
    create_files(tmp_path, "ä 1.nii", "2.nii", "m/1.nii", "m/2.nii")
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert list(map(dict, discover_dataset(tmp_path / name).cases)) == [
        {"image": f"{tmp_path}/ä 1.nii", "label": f"{tmp_path}/m/1.nii", "subset": "training", "patient": "7"},
        {"image": f"{tmp_path}/2.nii", "label": f"{tmp_path}/m/2.nii", "subset": "validation", "patient": "8"},
    ]


def test_every_fault_of_a_list_is_reported(tmp_path):
    create_files(tmp_path, "a.nii", "b.nii", "m.nii")
    (path := tmp_path / "a.csv").write_text("image,label\na.nii,m.nii\na.nii,m.nii\nb.nii,\n,m.nii\nc.nii,m.nii\n")
    dataset = discover_dataset(path)
    assert [len(lines) for lines in (dataset.cases, dataset.warnings)] == [1, 1]
    assert all(word in line for word, line in zip(("twice", "lacks a scan", "not exist"), dataset.errors, strict=True))
    path.write_text("a.nii,m.nii\n")
    with assert_user_error("needs a header"):
        discover_dataset(path)
