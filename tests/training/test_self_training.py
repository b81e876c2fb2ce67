from itertools import compress

import nibabel as nib
import pytest
import torch
from ignite.engine import Events

from medseg_networks.bundle.configs.generate import write_configs
from medseg_networks.bundle.workflow import build_workflow
from medseg_networks.demo.phantoms import make_phantom
from medseg_networks.training.provenance import find_training_cases
from medseg_networks.training.pseudo_labels import apply_cutmix, compute_pseudo_labels
from tests.helpers import TINY, assert_user_error
from tests.training.conftest import SMALL


def test_uncertain_classes_are_ignored():
    probabilities = torch.tensor([[0.95, 0.03, 0.02], [0.1, 0.85, 0.05], [0.01, 0.01, 0.98]]).t()[None, :, None]
    assert compute_pseudo_labels(probabilities.log(), 0.9, has_regions=False).tolist() == [[[[0, 255, 2]]]]


def test_each_uncertain_region_is_ignored_separately():
    probabilities = torch.tensor([0.95, 0.2, 0.01]).view(1, 3, 1, 1)
    assert compute_pseudo_labels(probabilities.logit(), 0.9, has_regions=True).flatten().tolist() == [1, 255, 0]


@pytest.mark.parametrize("size", [(20, 30), (3, 20, 30)])
def test_cutmix_moves_images_and_labels_together(size):
    labels = torch.arange(4, dtype=torch.uint8).view(4, 1, *[1] * len(size)).expand(4, 1, *size)
    images, mixed_labels = apply_cutmix(labels.float().expand(4, 2, *size), labels)
    assert torch.equal(images, mixed_labels.float().expand_as(images))
    fractions = (mixed_labels != labels).flatten(1).float().mean(1)
    assert 0.07 < fractions.min() < fractions.max() < 0.52


@pytest.fixture
def unlabelled(tmp_path, phantoms):
    """Two usable scans, a damaged one, and scans of the held-out patients phantom0 and phantom1 in four disguises."""
    directory = tmp_path / "unlabelled"
    names = ["new_a", "new_b", "Phantom0", "phantom1/scan", "patient101"]
    for seed, name in enumerate(names, start=100):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        make_phantom(seed)[0].to_filename(directory / f"{name}.nii.gz")
    nib.load(phantoms / "phantom0.nii.gz").to_filename(directory / "renamed.nii")
    (directory / "damaged.nii.gz").write_text("not a scan")
    return directory


@pytest.mark.slow
def test_self_training_resumes_exactly_and_never_uses_held_out_patients(train_small, phantoms, unlabelled, tmp_path):
    options = {"unlabelled_dir": str(unlabelled), "test_patients": ["phantom0", "patient101"], "batch_size": 4}
    options |= {"pseudo_label_threshold": 0.3}
    expected = train_small(tmp_path / "expected", **options)
    scans = sorted(path for path in unlabelled.rglob("*.nii*") if path.name != "damaged.nii.gz")
    flags = find_training_cases([{"image": path} for path in scans], tmp_path / "expected/models/model.pt")
    assert [path.name for path in compress(scans, flags)] == ["new_a.nii.gz", "new_b.nii.gz"]

    write_configs(TINY, tmp_path / "resumed")
    workflow = build_workflow(tmp_path / "resumed", "train", dataset_dir=phantoms, **SMALL | options)
    workflow.initialize()
    trainer = workflow.parser.get_parsed_content("train#trainer")
    batches = []
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: batches.append(trainer.state.batch))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: trainer.terminate())
    trainer.run()
    assert ["labelled" in batch for batch in batches] == [False, True]
    assert [bool((label == 255).any()) for label in batches[1]["label"]] == [False, False, True, True]
    with assert_user_error("other unlabelled scans"):
        train_small(tmp_path / "resumed", resume=True, **options | {"unlabelled_dir": None})
    assert train_small(tmp_path / "resumed", resume=True, **options) == expected
