"""No held-out case is trained on, however the data or the options state the split."""

import json

import pytest

from medseg_networks import Split
from medseg_networks.bundle.presets.acdc import RLUNET_ACDC
from medseg_networks.bundle.registry import SHIPPED
from medseg_networks.datasets.custom import discover_dataset
from medseg_networks.datasets.splits import PUBLIC_PATIENT
from tests.helpers import assert_user_error, create_files

CUSTOM = {"channels": []}
NAMES = "abcdef"


def list_subsets(data, layout=CUSTOM, subsets=("training", "validation", "test"), **options):
    split = Split(data, layout, **options)
    return [" ".join(case.name for case in split.cases(subset)) for subset in subsets]


@pytest.fixture
def data(tmp_path):
    create_files(tmp_path, *(f"{directory}/{name}.nii" for directory in ("images", "labels") for name in NAMES))
    return tmp_path


def write_list(data, **columns):
    rows = [("image", "label", *columns)]
    rows += zip([f"images/{n}.nii" for n in NAMES], [f"labels/{n}.nii" for n in NAMES], *columns.values(), strict=True)
    (data / "list.csv").write_text("\n".join(",".join(row) for row in rows))
    return data / "list.csv"


def make_rows(names, **entries):
    return [{"image": f"images/{name}.nii", "label": f"labels/{name}.nii", **entries} for name in names]


@pytest.mark.parametrize("patient_column", ["Subject ID", "PatientID", "participant_id", "Patient No.", "MRN"])
@pytest.mark.parametrize("subset_column", ["Data Split", "Partition", "usage"])
def test_columns_are_recognised_as_people_name_them(data, patient_column, subset_column):
    subsets = ["Train", "train", "VAL", "", "hold-out", "Test set"]
    path = write_list(data, **{patient_column: "AaBBCC", subset_column: subsets})
    assert list_subsets(path) == ["a b", "c d", "e f"]
    assert [case.patient for case in Split(path, CUSTOM).cases("all")] == list("AABBCC")


def test_a_flag_column_marks_test_cases_and_an_unknown_subset_is_rejected(data):
    assert list_subsets(write_list(data, is_test="000011")) == ["a b c d", "", "e f"]
    with assert_user_error("the column split must be train, validation or test, got tset"):
        list_subsets(write_list(data, split=["train"] * 5 + ["tset"]))


def test_the_data_holds_out_patients_that_the_options_do_not_list(data):
    path = write_list(data, patient="ABCDEE", split=["", "", "test", "val", "train", "test"])
    assert list_subsets(path, validation_patients=["B", "C"]) == ["a", "b d", "c e f"]
    assert list_subsets(None, split_file=path) == ["a b", "d", "c e f"]
    assert [list_subsets(path, fold=fold, folds=3)[2] for fold in range(3)] == ["c e f"] * 3


def test_a_stated_subset_does_not_cancel_the_drawn_ones(data):
    assert list_subsets(data, held_out_share=0.2) == ["a", "b e", "c d f"]
    path = write_list(data, split=["test"] + [""] * 5)
    assert list_subsets(path, held_out_share=0.2) == ["", "b e", "a c d f"]


@pytest.mark.parametrize(
    "keys", [("training", "val", "testing"), ("Train", "valid", "test"), ("data", "dev", "holdout")]
)
def test_json_subsets_are_recognised_in_a_list_and_in_a_dataset_json(data, keys):
    content = dict(zip(keys, map(make_rows, ("abc", "de", "f")), strict=True))
    (data / "dataset.json").write_text(json.dumps(content))
    assert list_subsets(data / "dataset.json") == list_subsets(data) == ["a b c", "d e", "f"]


@pytest.mark.parametrize("patient", [None, "", "N/A", float("nan"), "unknown"])
def test_a_missing_patient_is_derived_from_the_name(data, patient):
    (data / "list.json").write_text(json.dumps(make_rows(NAMES, patient=patient)))
    assert [case.patient for case in Split(data / "list.json", CUSTOM).cases("all")] == list(NAMES)


def test_directories_state_subsets_unless_there_is_only_one(tmp_path):
    for subset, name in {"train": "a", "valid": "b", "Testing": "c"}.items():
        create_files(tmp_path / "all" / subset, f"images/{name}.nii", f"labels/{name}.nii")
    assert list_subsets(tmp_path / "all") == ["a", "b", "c"]
    assert list_subsets(tmp_path / "all/Testing") == ["c", "", ""]


def test_listed_patients_match_in_any_letter_case_and_by_their_cases(data):
    path = write_list(data, patient=["P1", "P1", "P2", "P2", "7", "P4"])
    assert list_subsets(path, validation_patients=7, test_patients=[" p1", "D"]) == ["f", "e", "a b c d"]
    assert list_subsets(path, validation_patients=["P1"], test_patients="P1") == ["c d e f", "", "a b"]


@pytest.mark.parametrize("option", ["validation_patients", "test_patients"])
@pytest.mark.parametrize("names", [["a", "bb"], "a,b", ["a.nii"]])
def test_a_listed_patient_that_the_data_lacks_stops_training_but_not_evaluation(data, option, names):
    split = Split(data, CUSTOM, **{option: names})
    assert len(split.cases("all")) == len(NAMES)
    with assert_user_error(f"{option} must list patients of the data"):
        split.cases("training")


def test_the_patients_of_the_shipped_bundles_may_be_absent():
    for spec in SHIPPED.values():
        patients = [*spec.validation_patients, *spec.test_patients, *spec.paper.options.get("test_patients", ())]
        assert [name for name in patients if not PUBLIC_PATIENT.fullmatch(name.casefold())] == []


def test_the_test_set_of_the_acdc_challenge_is_neither_pooled_nor_trained_on(tmp_path):
    for number in range(1, 151):
        stem = f"{'training' if number <= 100 else 'testing'}/patient{number:03}/patient{number:03}_frame01"
        create_files(tmp_path, f"{stem}.nii.gz", f"{stem}_gt.nii.gz")

    def count_cases(data, **options):
        lists = {"validation_patients": RLUNET_ACDC.validation_patients, "test_patients": RLUNET_ACDC.test_patients}
        split = Split(data, "beside", **lists | options)
        return [len(split.cases(subset)) for subset in ("training", "validation", "test", "challenge")]

    assert count_cases(tmp_path) == [70, 10, 20, 50]
    assert count_cases(tmp_path, test_patients=["Patient002"]) == [89, 10, 1, 50]
    assert count_cases(tmp_path, fold=0) == [64, 16, 20, 50]
    assert count_cases(tmp_path / "testing") == [0, 0, 50, 0]
    with assert_user_error("must list patients of the data, such as 'patient...', got 'patient02'"):
        count_cases(tmp_path, test_patients=["patient02"])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "names", [["josé", "muñoz", "Gómez_Núñez"], ["Søren"], ["gdÅg"], ["Müller", "Weiß"], ["çà"], ["Œuvre’s"]]
)
def test_names_are_decoded_in_each_encoding_that_spreadsheets_save(tmp_path, encoding, names):
    create_files(tmp_path, *(f"{name}{ending}.nii" for name in names for ending in ("", "_mask")))
    text = "image,label\r\n" + "".join(f"{name}.nii,{name}_mask.nii\r\n" for name in names)
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    assert list_subsets(tmp_path / "list.csv")[0] == " ".join(names)


def test_a_list_in_another_encoding_gets_the_advice_to_save_it_as_utf8(tmp_path):
    create_files(tmp_path, "Иванов.nii", "mask.nii")
    (tmp_path / "list.csv").write_bytes("image,label\nИванов.nii,mask.nii".encode("cp1251"))
    (error,) = discover_dataset(tmp_path / "list.csv").errors
    assert "save the list as UTF-8" in error
