"""Small generated data sets, named and numbered as the official downloads are."""

import json

import h5py
import numpy as np
from PIL import Image

from medseg_networks.demo.phantoms import make_phantom
from tests.helpers import save_nifti
from tests.slides import encode_kaggle_rle, make_kidney, make_square, write_slide

# BTCV's label of the aorta, gallbladder, left kidney, right kidney, liver, pancreas, spleen and stomach
BTCV_ORGANS = [8, 4, 3, 2, 6, 11, 1, 7]
SEQUENCES = {2021: ("_t1", "_t1ce", "_t2", "_flair", "_seg"), 2023: ("-t1n", "-t1c", "-t2w", "-t2f", "-seg")}


def make_abdomen(seed):
    """Return HU, BTCV's 13 labels and the bundles' 8, as (left, anterior, superior). Each organ is a square."""
    random = np.random.default_rng(seed)
    raw = np.zeros((64, 60, 4), np.uint8)
    for value in range(1, 14):
        x, y = 4 + 14 * np.array(divmod(value - 1, 4)) + random.integers(0, 2, 2)
        raw[x : x + 11, y : y + 11] = value
    organs = sum((raw == value) * np.uint8(organ) for organ, value in enumerate(BTCV_ORGANS, 1))
    scan = np.where(raw > 0, 20 * raw.astype(int), -100) + random.integers(-5, 5, raw.shape)
    return scan.astype(np.int16), raw, organs


def write_btcv(directory):
    for number in (1, 5, 6, 7, 10, 61):
        scan, raw, _ = make_abdomen(number)
        subset_directory = directory / "Abdomen/RawData" / ("Training" if number <= 40 else "Testing")
        save_nifti(subset_directory / f"img/img{number:04}.nii.gz", scan, np.diag([-2, 2, 5, 1]))
        if number <= 40:
            save_nifti(subset_directory / f"label/label{number:04}.nii.gz", raw, np.diag([-2, 2, 5, 1]))


def write_transunet(directory):
    for name in ("train_npz", "test_vol_h5"):
        (directory / name).mkdir()
    for number in (1, 5, 10):
        scan, _, organs = (voxels[:, ::-1].transpose(2, 0, 1).astype(np.float32) for voxels in make_abdomen(number))
        image = (scan.clip(-125, 275) + 125) / 400
        if number == 1:
            with h5py.File(directory / f"test_vol_h5/case{number:04}.npy.h5", "w") as file:
                file["image"], file["label"] = image, organs
            continue
        for slice_index, (pixels, label) in enumerate(zip(image, organs, strict=True)):
            np.savez(directory / f"train_npz/case{number:04}_slice{slice_index:03}.npz", image=pixels, label=label)


def make_tumour(seed):
    """Return T1, T1ce, T2 and FLAIR, and labels with the enhancing tumour as 3."""
    random = np.random.default_rng(seed)
    x, y, _ = np.indices((64, 60, 5))
    distance = np.hypot(x - random.integers(26, 38), y - random.integers(26, 34))
    label = np.select([distance < 6, distance < 11, distance < 17], [1, 3, 2]).astype(np.uint8)
    contrasts = [(300, 150, 250, 280), (300, 150, 280, 900), (200, 900, 700, 500), (200, 400, 900, 600)]
    brain = np.hypot(x - 32, y - 30) < 29
    return [(brain * (np.array(c)[label] + random.integers(0, 40, x.shape))).astype(np.int16) for c in contrasts], label


def write_tumour(directory, name, year, seed):
    scans, label = make_tumour(seed)
    label = np.where((label == 3) & (year == 2021), 4, label).astype(np.uint8)
    for voxels, ending in zip([*scans, label], SEQUENCES[year], strict=True):
        save_nifti(directory / name / f"{name}{ending}.nii.gz", voxels, np.diag([-1.5, -1.5, 1.5, 1]))
    return directory / name


def write_brats(directory):
    for number in (0, 1, 2, 3, 4, 5, 15, 16):
        write_tumour(
            directory, *((f"BraTS2021_{number:05}", 2021), (f"BraTS-GLI-{number:05}-000", 2023))[number % 2], number
        )


def write_acdc(directory):
    for number in (1, 2, 4, 5, 19):
        (patient := directory / f"database/training/patient{number:03}").mkdir(parents=True)
        (patient / "Info.cfg").write_text("ED: 1\nES: 12\n")
        save_nifti(patient / f"{patient.name}_4d.nii.gz", np.ones((8, 8, 3, 4), np.int16))
        for image, ending in zip(make_phantom(number), ("", "_gt"), strict=True):
            image.to_filename(patient / f"{patient.name}_frame01{ending}.nii.gz")


def write_busi(directory):
    numbers = {"benign": (1, 2, 3, 4, 6), "malignant": (1, 2, 3), "normal": (1, 2)}
    random = np.random.default_rng(0)
    for kind, number in [(name, each) for name, listed in numbers.items() for each in listed]:
        y, x = np.indices((random.integers(70, 90), random.integers(100, 130)))
        lesions = [np.hypot(x - centre, y - random.integers(25, 45)) < 15 * (kind != "normal") for centre in (25, 75)]
        lesions = lesions[: 2 - number % 2]
        (stem := directory / "Dataset_BUSI_with_GT" / kind / f"{kind} ({number})").parent.mkdir(
            parents=True, exist_ok=True
        )
        grey = np.where(np.any(lesions, 0), 20, 150) + random.integers(0, 80, x.shape)
        Image.fromarray(grey.astype(np.uint8)).convert("RGB").save(f"{stem}.png")
        for lesion, ending, mode in zip(lesions, ("_mask", "_mask_1"), ("1", "RGBA"), strict=False):
            Image.fromarray(lesion).convert(mode).save(f"{stem}{ending}.png")


def write_hubmap(directory):
    """Kaggle's files, but small, and so with a stated resolution. Two slides of one donor are for testing."""
    (directory / "train").mkdir()
    names = ("0486052bb", "2f6ecfcdf", "095bf7a1f", "1e2425f28", "e79de561c", "b2dc8411c")
    rows = ["id,encoding"]
    for seed, name in enumerate(names):
        pixels, mask = make_kidney(seed)
        write_slide(directory / f"train/{name}.tiff", pixels, tile=(128, 128))
        (directory / f"train/{name}-anatomical-structure.json").write_text(
            json.dumps([make_square("Cortex", 0, 0, 300)])
        )
        rows.append(f"{name},{encode_kaggle_rle(mask)}")
    (directory / "train.csv").write_text("\n".join(rows))
    (directory / "sample_submission.csv").write_text("id,predicted\n" + "".join(f"{name},\n" for name in names))
    donors = "".join(f"{name}.tiff,{donor}\n" for name, donor in zip(names, (1, 2, 3, 4, 5, 2), strict=True))
    (directory / "HuBMAP-20-dataset_information.csv").write_text(f"image_file,patient_number\n{donors}")


OF_BUNDLE = {
    "convwin_hubmap": "hubmap",
    "rlunet_synapse": "btcv",
    "convwin_synapse": "btcv",
    "rlunet_brats": "brats",
    "rlunet_acdc": "acdc",
    "rlunet_busi": "busi",
}
