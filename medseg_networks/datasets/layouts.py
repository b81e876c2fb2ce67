"""How data sets name their files. Every layout also takes a scan `X` with its label `X<label_ending>` beside it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medseg_networks.datasets.matching import SEPARATORS, find_label_files, strip_role
from medseg_networks.errors import check_choice
from medseg_networks.io.formats import RASTER, TRANSUNET, VOLUME_FORMATS, get_format, get_stem
from medseg_networks.io.slides.names import get_slide_name


def _match_group(pattern: str, name: str) -> str | None:
    """Return the first group of `pattern` if it matches the whole `name`, in any letter case."""
    match = re.fullmatch(pattern, name, re.IGNORECASE)
    return match[1] if match else None


class Layout:
    """Scans and labels side by side, as in ACDC. A case's patient is its name up to the first underscore."""

    formats: tuple[str, ...] = VOLUME_FORMATS
    dicom = True
    sequences: Mapping[str, tuple[str, ...]] = {}  # the network's channels, with the endings of their files
    colour = False
    example = ""

    def get_scan_case(self, path: Path) -> str:
        """Return the name of the case that a scan's file belongs to."""
        return get_stem(path)

    def get_label_case(self, path: Path, label_ending: str) -> str | None:
        """Return the name of the case whose label a file is, or None if it is no label."""
        return get_stem(path).removesuffix(label_ending) if get_stem(path).endswith(label_ending) else None

    def find_labels(self, files: Sequence[Path]) -> set[Path]:
        """Return the labels among `files` that the option `skip` cannot describe."""
        return set()

    def get_sequence(self, path: Path) -> str | None:
        """Return the channel that a file's name ends in, if any."""
        endings = self.sequences.items()
        return next((name for name, ends in endings if _match_group(f".+[_-]({'|'.join(ends)})", get_stem(path))), None)

    def is_part(self, path: Path) -> bool:
        """Return whether a file is one of several that make a scan."""
        return False

    def get_case_directory(self, path: Path) -> Path:
        """Return the directory that a scan and its label have in common."""
        return path.parent

    def get_patient(self, case: str) -> str:
        """Return the patient of the case of this name."""
        return case.partition("_")[0]

    def get_group(self, case: str) -> str:
        """Return the kind of case, where a data set's scores are given by kind."""
        return ""


class BTCV(Layout):
    """`img/img0001.nii.gz` with `label/label0001.nii.gz`, or TransUNet's files, which hold their own labels."""

    formats = (*VOLUME_FORMATS, TRANSUNET)
    example = "img0001.nii.gz with label0001.nii.gz, TransUNet's npz and h5 files, or "

    def get_scan_case(self, path: Path) -> str:
        return (get_format(path) == TRANSUNET and _match_group(r"(.+)_slice\d+", get_stem(path))) or get_stem(path)

    def get_label_case(self, path: Path, label_ending: str) -> str | None:
        if get_format(path) == TRANSUNET:
            return self.get_scan_case(path)
        number = _match_group(r"label(\d{4})", get_stem(path))
        return f"img{number}" if number else super().get_label_case(path, label_ending)

    def is_part(self, path: Path) -> bool:
        return path.suffix.lower() == ".npz"

    def get_case_directory(self, path: Path) -> Path:
        return path.parent.parent if _match_group("(img|image|label)s?(Tr)?", path.parent.name) else path.parent

    def get_patient(self, case: str) -> str:
        number = _match_group(r"(?:img|case)(\d{4})", case)
        return f"case{number}" if number else super().get_patient(case)


class BraTS(Layout):
    """Four sequences and a label, named as up to 2021 (`X_t1ce`, `X_seg`) or as from 2023 on (`X-t1c`, `X-seg`)."""

    sequences: Mapping[str, tuple[str, ...]] = {
        "t1": ("t1", "t1n"),
        "t1ce": ("t1ce", "t1c"),
        "t2": ("t2", "t2w"),
        "flair": ("flair", "t2f"),
    }
    dicom = False  # A scanner's sequences are neither registered nor skull-stripped.
    example = "X_t1, X_t1ce, X_t2 and X_flair with X_seg, X-t1n, X-t1c, X-t2w and X-t2f with X-seg, or "

    def is_part(self, path: Path) -> bool:
        """nnU-Net numbers the sequences, in an order that the user has to state."""
        return bool(self.get_sequence(path) or _match_group(r"(.+)_000[0-3]", get_stem(path)))

    def get_scan_case(self, path: Path) -> str:
        return (self.is_part(path) and _match_group("(.+)[_-].+", get_stem(path))) or get_stem(path)

    def get_label_case(self, path: Path, label_ending: str) -> str | None:
        if get_stem(path) == "W39_1998.09.19_Segm":  # one label of the 2020 download is named so
            return path.parent.name
        return _match_group("(.+)[_-]seg", get_stem(path)) or super().get_label_case(path, label_ending)

    def get_patient(self, case: str) -> str:
        """From 2023 on, the last three digits count a patient's visits."""
        return _match_group(r"(BraTS-.+)-\d{3}", case) or case


class BUSI(Layout):
    """`benign (4).png` with `benign (4)_mask.png`, and `_mask_1` and so on for further lesions."""

    formats = (RASTER,)

    def get_label_case(self, path: Path, label_ending: str) -> str | None:
        return _match_group(r"(.+)_mask(_\d+)?", get_stem(path)) or super().get_label_case(path, label_ending)

    def get_group(self, case: str) -> str:
        return (_match_group(r"(benign|malignant|normal) \(\d+\)", case) or "").lower()


class SlideLayout(Layout):
    """Slides and tiles, whose labels `slides.py` finds."""

    def get_scan_case(self, path: Path) -> str:
        return get_slide_name(path)


class CustomLayout(Layout):
    """A user's data, whose labels `custom.py` finds.

    Args:
        channels: the name of each, which is also how its file's name ends if it has a file of its own.
        pictures: whether the scans are 2D images.
        colour: whether those are read as red, green and blue.
        dicom: whether DICOM is read, which has one channel.
    """

    def __init__(
        self, channels: Sequence[str] = (), pictures: bool = False, colour: bool = False, dicom: bool = True
    ) -> None:
        self.channels = tuple(channels)
        self.colour = colour
        self.dicom = dicom and len(channels) < 2 and not colour
        self.formats = (RASTER,) if pictures else VOLUME_FORMATS
        self.sequences = {name: (name,) for name in channels} if len(channels) > 1 else {}

    def find_labels(self, files: Sequence[Path]) -> set[Path]:
        return find_label_files(files)

    def get_sequence(self, path: Path) -> str | None:
        matching = (
            name for name in self.channels if _match_group(f"((.*[{SEPARATORS}])?{re.escape(name)})", get_stem(path))
        )
        return max(matching, key=len, default=None)

    def is_part(self, path: Path) -> bool:
        return self.get_sequence(path) is not None

    def get_scan_case(self, path: Path) -> str:
        """A file that is named only for its channel, or as an image, has the name of its directory."""
        stem = get_stem(path)
        name = stem[: -len(channel)].rstrip(SEPARATORS) if (channel := self.get_sequence(path)) else stem
        directories = (parent.name for parent in path.parents if strip_role(parent.name))
        return name if strip_role(name) else next(directories, stem)

    def get_patient(self, case: str) -> str:
        return case


LayoutName = str | Mapping[str, Any]  # one of `LAYOUTS`, or the arguments of `CustomLayout`
SLIDES = "slides"
LAYOUTS = {"beside": Layout(), "btcv": BTCV(), "brats": BraTS(), "busi": BUSI(), SLIDES: SlideLayout()}


def get_layout(name: LayoutName) -> Layout:
    """Return the layout for the option `layout`."""
    if isinstance(name, Mapping):
        return CustomLayout(**name)
    check_choice("layout", name, tuple(LAYOUTS))
    return LAYOUTS[name]
