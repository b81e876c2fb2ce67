import pytest
import torch
from monai.losses import DiceCELoss

from medseg_networks import RandWarpBatchd, RLUNetLoss2, ToRegionsBatchd
from medseg_networks.losses.partial import mask_unlabelled
from medseg_networks.utils.constants import IGNORE_LABEL

LOSSES = [RLUNetLoss2(), DiceCELoss(to_onehot_y=True, softmax=True)]
ALL_LABELLED = torch.ones(2, 4, dtype=torch.bool)


def make_batch():
    return torch.randn(2, 4, 6, 6, requires_grad=True), torch.randint(4, (2, 1, 6, 6), dtype=torch.uint8)


@pytest.mark.parametrize("loss", LOSSES)
def test_complete_labels_give_the_plain_loss(loss):
    logits, label = make_batch()
    torch.testing.assert_close(loss(*mask_unlabelled(logits, label, ALL_LABELLED)), loss(logits, label))


@pytest.mark.parametrize("loss", LOSSES)
def test_ignored_voxels_get_no_gradient(loss):
    logits, label = make_batch()
    label[:, :, :3] = IGNORE_LABEL
    loss(*mask_unlabelled(logits, label, ALL_LABELLED)).backward()
    assert not logits.grad[:, :, :3].any()
    assert logits.grad[:, :, 3:].abs().min() > 0


@pytest.mark.parametrize("loss", LOSSES)
def test_an_unlabelled_class_is_as_good_as_background(loss):
    logits, label = make_batch()
    label[0][label[0] == 2] = 0
    labelled = ALL_LABELLED.clone()
    labelled[0, 2] = False
    exchanged = torch.stack([logits[0, [2, 1, 0, 3]], logits[1]])
    expected = loss(*mask_unlabelled(logits, label, labelled))
    torch.testing.assert_close(loss(*mask_unlabelled(exchanged, label, labelled)), expected)
    assert not torch.isclose(loss(exchanged, label), loss(logits, label))


def test_a_region_is_ignored_where_its_membership_is_unknown():
    label = torch.tensor([0, 1, IGNORE_LABEL], dtype=torch.uint8).view(1, 1, 1, 3)
    batch = {"label": label, "labelled": torch.tensor([[True, True, False]])}
    regions = ToRegionsBatchd("label", {"whole": (1, 2), "core": (1,)})(batch)["label"]
    assert regions[0, :, 0].tolist() == [[IGNORE_LABEL, 1, IGNORE_LABEL], [0, 1, IGNORE_LABEL]]
    logits = torch.randn(1, 2, 1, 3, requires_grad=True)
    RLUNetLoss2(sigmoid=True)(*mask_unlabelled(logits, regions, batch["labelled"])).backward()
    assert torch.equal(logits.grad == 0, regions == IGNORE_LABEL)


def test_flipping_exchanges_which_side_is_labelled():
    label = torch.ones(20, 1, 4, 4, dtype=torch.uint8)
    batch = {"image": label.float(), "label": label, "labelled": torch.tensor([[True, True, False]] * 20)}
    warped = RandWarpBatchd((4, 4), 0, (1, 1), True, swaps=[[1, 2]])(batch)
    values = warped["label"][:, 0, 2, 2]
    assert set(values.tolist()) == {1, 2}
    assert torch.equal(warped["labelled"][:, 1:], torch.stack([values == 1, values == 2], 1))
