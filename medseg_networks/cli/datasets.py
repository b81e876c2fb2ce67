"""The commands that inspect a data set and create a bundle for it."""

import shlex
from pathlib import Path

from medseg_networks.bundle.registry import SHIPPED
from medseg_networks.cli.arguments import parse_flag, parse_names, parse_number
from medseg_networks.errors import MedsegError, check_choice


def check(data: str, *, labels: str = "", mpp: str = "", labelled_slices: str = "all", name_by: str = "series") -> None:
    """Read every labelled case, summarise the data, and list every problem.

    Args:
        data: A directory of scans with their labels, a CSV or JSON list of them, or a COCO file.
        labels: Names for the values but 0 in ascending order, or the named structures to use, as in "liver,tumour".
        mpp: For slides and tiles, the µm per pixel, instead of what their files state.
        labelled_slices: all (the default), or nonempty if only the slices that contain a structure are labelled.
        name_by: series (the default), or directory to show the paths in a DICOM export, which may name patients.
    """
    from medseg_networks.bundle.create import check_data

    check_choice("--name-by", name_by, ("series", "directory"))
    options = {"labelled_slices": labelled_slices, "show_paths": name_by == "directory"}
    check_data(Path(data), parse_names(labels), parse_number("mpp", mpp), **options)


def new(
    folder: str,
    *,
    data: str = "",
    like: str = "",
    network: str = "",
    size: str = "",
    labels: str = "",
    mpp: str = "",
    labelled_slices: str = "all",
    paper: str = "False",
) -> None:
    """Write a bundle for your own data, with settings that follow from it. Then train it with `medseg train FOLDER`.

    Args:
        folder: The directory of the new bundle. It must be new or empty.
        data: A directory of scans with their labels, a CSV or JSON list of them, or a COCO file.
        like: A trained bundle to fine-tune. Its network is taken, and adapted to your channels and labels.
        network: rlunet (the default) or convwin.
        size: small (the default, which a CPU can train), medium or large.
        labels: Names for the values but 0 in ascending order, or the named structures to use, as in "liver,tumour".
        mpp: For slides and tiles, the µm per pixel, instead of what their files state.
        labelled_slices: all (the default), or nonempty if only the slices that contain a structure are labelled.
        paper: Write the paper's network and recipe. With --like, that bundle's, for its own kind of data.
    """
    from medseg_networks.bundle.create import create_bundle, create_paper_bundle

    is_paper = parse_flag("paper", paper)
    if is_paper and like:
        if network or size or labels or mpp:
            raise MedsegError("--like with --paper writes that bundle's paper form as it is; give no more than --data")
        create_paper_bundle(Path(folder), like, Path(data) if data else None)
    elif data:
        create_bundle(
            Path(folder),
            Path(data),
            like,
            network,
            size,
            parse_names(labels),
            parse_number("mpp", mpp),
            is_paper,
            labelled_slices,
        )
    else:
        raise MedsegError("no data was given: medseg new FOLDER --data DATA")
    argument = f"./{folder}" if folder in SHIPPED else folder
    print("\nTrain it:", shlex.join(["medseg", "train", argument, *([] if data else ["--data", "DATA"])]))
