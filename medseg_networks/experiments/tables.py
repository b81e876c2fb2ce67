"""The papers' experiments: each table's rows, their config overrides and their published scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from medseg_networks.bundle.presets.synapse import ORGANS
from medseg_networks.errors import MedsegError, check_choice


@dataclass(frozen=True)
class Column:
    """A score in a table.

    Attributes:
        title: the heading.
        metric: "dice" or "hd95".
        structure: the structure that is scored, or "" for the mean over the structures.
        groups: the groups of cases whose scores are averaged, or () for all cases together.
    """

    title: str
    metric: str = "dice"
    structure: str = ""
    groups: tuple[str, ...] = ()


@dataclass(frozen=True)
class Row:
    """One training configuration.

    Attributes:
        name: the value for `--rows` and the name of its directory. Within a bundle, equal names have equal options.
        title: the text in the table.
        options: overrides of the bundle's `paper.json`.
        published: the paper's score for each column, Dice in percent, or () if the scores are not available.
    """

    name: str
    title: str
    options: Mapping[str, Any] = field(default_factory=dict)
    published: tuple[float, ...] = ()


@dataclass(frozen=True)
class Table:
    """A table or figure of a paper.

    Attributes:
        name: the argument of `medseg reproduce`.
        title: what is compared.
        bundle: the shipped bundle whose `paper.json` the rows override.
        columns: the scores.
        rows: the configurations.
        protocol: the paper's scoring protocol, or None for the bundle's.
        paper_split: the paper's division of the data, in words.
        note: a discrepancy in the published table.
        compares_learning_rates: whether the rows depend on the paper's optimizer, which every scale then keeps.
    """

    name: str
    title: str
    bundle: str
    columns: tuple[Column, ...]
    rows: tuple[Row, ...]
    paper_split: str
    protocol: str | None = None
    note: str = ""
    compares_learning_rates: bool = False

    def select_rows(self, names: Sequence[str]) -> list[Row]:
        """Return the rows with these names or one-based numbers in table order, or all rows if `names` is empty."""
        numbered = {str(number): row.name for number, row in enumerate(self.rows, 1)}
        selected = [numbered.get(name, name) for name in names]
        for name in selected:
            check_choice(f"--rows of {self.name}", name, tuple(numbered.values()))
        return [row for row in self.rows if not selected or row.name in selected]


def _add_scores(row: Row, *published: float) -> Row:
    return replace(row, published=published)


def _override_network(**arguments: Any) -> dict[str, Any]:
    return {f"network_def#{name}": value for name, value in arguments.items()}


_DICE = Column("Dice")
_HD95 = Column("HD95", "hd95")
_ORGAN_COLUMNS = (*(Column(organ, structure=organ) for organ in ORGANS), _DICE, _HD95)
_SYNAPSE: dict[str, Any] = {"protocol": "transunet", "paper_split": "18 training and 12 test cases"}
_HUBMAP: dict[str, Any] = {
    "bundle": "convwin_hubmap",
    "columns": (_DICE,),
    "paper_split": "10 training and 5 test slides, which it does not name",
}

_RLUNET = Row("rl-unet", "RL-Unet")
_BASELINE_LOSS = {"loss": "@baseline_loss"}
_RLUNET_TABLES = (
    Table(
        "rlunet-table1",
        "RL-Unet on Synapse",
        "rlunet_synapse",
        _ORGAN_COLUMNS,
        (_add_scores(_RLUNET, 86.95, 67.48, 82.68, 79.47, 93.84, 55.97, 90.21, 77.41, 80.13, 22.07),),
        note="The published organ scores average 79.25, not the printed 80.13.",
        **_SYNAPSE,
    ),
    Table(
        "rlunet-table2",
        "RL-Unet on BraTS 2021",
        "rlunet_brats",
        (
            Column("ET", structure="enhancing tumour"),
            Column("TC", structure="tumour core"),
            Column("WT", structure="whole tumour"),
            _DICE,
        ),
        (_add_scores(_RLUNET, 85.27, 88.12, 91.52, 88.36),),
        paper_split="a random 8:1:1 split, which it does not list",
        note="The published region scores average 88.30, not the printed 88.36.",
    ),
    Table(
        "rlunet-table3",
        "RL-Unet on ACDC",
        "rlunet_acdc",
        (
            Column("RV", structure="right ventricle"),
            Column("Myo", structure="myocardium"),
            Column("LV", structure="left ventricle"),
            _DICE,
        ),
        (_add_scores(_RLUNET, 88.54, 87.65, 95.46, 91.18),),
        paper_split="70 training, 10 validation and 20 test patients, with two cases each",
        note="The published structure scores average 90.55, not the printed 91.18.",
    ),
    Table(
        "rlunet-table4",
        "RL-Unet on BUSI",
        "rlunet_busi",
        (
            Column("benign", groups=("benign",)),
            Column("malignant", groups=("malignant",)),
            Column("Dice", groups=("benign", "malignant")),
        ),
        (_add_scores(_RLUNET, 74.92, 66.09, 70.51),),
        paper_split="a split that it does not state",
        note="Section 3.1 of the paper names the normal and malignant images; its table has benign and malignant.",
    ),
    Table(
        "rlunet-table5",
        "RL-Unet's components on Synapse",
        "rlunet_synapse",
        (_DICE, _HD95),
        (
            Row(
                "baseline",
                "Baseline (Swin-Unet)",
                _override_network(block="swin", decoder="mirror") | _BASELINE_LOSS,
                (77.28, 26.93),
            ),
            Row("resmlp", "+ ResMLP", _override_network(decoder="mirror") | _BASELINE_LOSS, (78.36, 28.12)),
            Row("dusm", "+ ResMLP + DUSM", _override_network(joint_attention=False) | _BASELINE_LOSS, (78.59, 26.45)),
            Row("attention", "+ ResMLP + DUSM + Attention", _BASELINE_LOSS, (79.69, 26.78)),
            replace(_RLUNET, title="+ ResMLP + DUSM + Attention + L2", published=(80.13, 22.07)),
            Row(
                "l1",
                "+ ResMLP + DUSM + Attention + L1",
                {"loss#_target_": "medseg_networks.RLUNetLoss1"},
                (79.95, 24.21),
            ),
        ),
        **_SYNAPSE,
    ),
    Table(
        "rlunet-table6",
        "RL-Unet's learning rate on Synapse",
        "rlunet_synapse",
        (_DICE, _HD95),
        (
            Row("rate-0.01", "0.01", {"learning_rate": 0.01}, (78.51, 28.67)),
            replace(_RLUNET, title="0.05", published=(80.13, 22.07)),
            Row("rate-0.1", "0.1", {"learning_rate": 0.1}, (78.87, 27.43)),
        ),
        compares_learning_rates=True,
        **_SYNAPSE,
    ),
)

_CONVWIN = Row("convwin-unet", "ConvWin-UNet")


def _make_architecture_row(encoder: str, decoder: str, depths: str = "base") -> Row:
    title = f"{encoder} encoder ({depths}), {decoder} decoder"
    if encoder == decoder == "group_convwin" and depths == "base":
        return replace(_CONVWIN, title=title)
    options = _override_network(encoder=encoder, decoder=decoder, depths=depths)
    return Row(f"{encoder}-{decoder}-{depths}", title, options)


def _make_expansion_row(expansion: str) -> Row:
    title = f"patch expanding {expansion}"
    if expansion == "B":
        return replace(_CONVWIN, title=title)
    return Row(f"expansion-{expansion.lower()}", title, _override_network(expansion=expansion))


def _pair_with_unaugmented(*rows: Row) -> tuple[Row, ...]:
    """Return each row followed by its variant without rotation and mirroring."""
    disabled = {"augmentation#transforms#0#degrees": 0.0, "augmentation#transforms#0#mirror": False}
    variants = (
        Row(f"{row.name}-unaugmented", f"{row.title}, no augmentation", {**row.options, **disabled}) for row in rows
    )
    return tuple(row for pair in zip(rows, variants, strict=True) for row in pair)


_CONVWIN_TABLES = (
    Table(
        "convwin-table2",
        "ConvWin-UNet's encoders on HuBMAP",
        rows=tuple(
            _make_architecture_row(encoder, decoder)
            for decoder in ("unet", "group_convwin")
            for encoder in ("unet", "swin", "convwin", "group_convwin")
        ),
        **_HUBMAP,
    ),
    Table(
        "convwin-table3",
        "ConvWin-UNet's decoders on HuBMAP",
        rows=tuple(
            _make_architecture_row("group_convwin", decoder, depths)
            for depths in ("base", "plus")
            for decoder in ("unet", "convwin", "group_convwin")
        ),
        **_HUBMAP,
    ),
    Table("convwin-table4", "ConvWin-UNet on Synapse", "convwin_synapse", _ORGAN_COLUMNS, (_CONVWIN,), **_SYNAPSE),
    Table(
        "convwin-table5",
        "ConvWin-UNet's patch expanding layers on Synapse",
        "convwin_synapse",
        (_DICE, _HD95),
        tuple(map(_make_expansion_row, "ABCDE")),
        **_SYNAPSE,
    ),
    Table(
        "convwin-figure4",
        "Augmentation for U-Net and ConvWin-UNet on HuBMAP",
        rows=_pair_with_unaugmented(_make_architecture_row("unet", "unet"), _CONVWIN),
        **_HUBMAP,
    ),
    Table(
        "convwin-figure5",
        "ConvWin-UNet's patch expanding layers on HuBMAP",
        rows=_pair_with_unaugmented(*map(_make_expansion_row, "BDE")),
        **_HUBMAP,
    ),
    Table(
        "convwin-figure6",
        "ConvWin-UNet's loss terms and outputs on HuBMAP",
        rows=(
            Row("ce", "CE", {"loss#ssim": 0} | _override_network(outputs=1)),
            Row("ce-dice", "CE + Dice", {"loss#ssim": 0, "loss#dice": 1.0} | _override_network(outputs=1)),
            Row("ce-ssim", "CE + MS-SSIM", _override_network(outputs=1)),
            Row("ce-dice-ssim", "CE + Dice + MS-SSIM", {"loss#dice": 1.0} | _override_network(outputs=1)),
            replace(_CONVWIN, title="CE + MS-SSIM, four outputs"),
        ),
        note="The paper's ImageNet-pretrained encoder is not published, so that comparison has no row.",
        **_HUBMAP,
    ),
)

TABLES = {table.name: table for table in (*_RLUNET_TABLES, *_CONVWIN_TABLES)}


def get_table(name: str) -> Table:
    """Return the table `name`, or raise a `MedsegError` that lists the tables."""
    if name not in TABLES:
        raise MedsegError(f"TABLE must be one of {', '.join(TABLES)}, got {name!r}")
    return TABLES[name]


def format_table_list() -> str:
    """Return each table's name, title and row names, for the terminal."""
    return "\n".join(
        f"{table.name:<16} {table.title}\n{'':<16}   rows: {', '.join(row.name for row in table.rows)}"
        for table in TABLES.values()
    )
