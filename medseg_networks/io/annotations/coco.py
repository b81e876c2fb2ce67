"""Reading COCO annotation files, each of which labels many images."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import takewhile
from os.path import commonpath
from pathlib import Path
from typing import Any

import numpy as np

from medseg_networks.errors import MedsegError
from medseg_networks.io.annotations.drawing import Drawing, Rings, close_ring, compute_run_union
from medseg_networks.io.runs import Runs, from_bands, merge_runs
from medseg_networks.io.slides.names import get_slide_name
from medseg_networks.io.slides.slide import Shape
from medseg_networks.io.volume import check_image_size


def _get_image_key(path: Path) -> str:
    return get_slide_name(path).casefold()


def _count_common_parts(listed: Path, actual: Path) -> int:
    """Return the number of trailing parts that two paths have in common."""
    pairs = zip(reversed(listed.parts), reversed(actual.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _decode_rle(encoding: Mapping[str, Any], shape: Shape, path: Path) -> Runs:
    """Decode run lengths, which alternate between background and object down the columns."""
    if tuple(encoding["size"]) != shape:
        raise ValueError(f"a mask has the size {encoding['size']}, and its image {list(shape)}")
    if isinstance(encoding["counts"], str):
        from pycocotools.mask import decode

        check_image_size(path, shape)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return from_bands(shape, [decode(dict(encoding))]).get(1, merge_runs(shape))
    ends = np.cumsum(encoding["counts"], dtype=np.int64)
    if min(encoding["counts"]) < 0 or ends[-1] != shape[0] * shape[1]:
        raise ValueError("a mask's run lengths do not add up to its size")
    return merge_runs(shape, ends[:-1:2], ends[1::2])


class CocoFile:
    """The `content` of the COCO file at `path`, indexed by image."""

    def __init__(self, path: Path, content: Mapping[str, Any]) -> None:
        self.path = path
        self._categories = {category["id"]: str(category["name"]).strip() for category in content["categories"]}
        self._images: dict[str, list[tuple[Path, Mapping[str, Any]]]] = defaultdict(list)
        for entry in content["images"]:
            listed = Path(entry["file_name"].replace("\\", "/"))
            self._images[_get_image_key(listed)].append((listed, entry))
        self._annotations: dict[object, list[Mapping[str, Any]]] = defaultdict(list)
        for annotation in content["annotations"]:
            self._annotations[annotation["image_id"]].append(annotation)

    def match_images(self, files: Iterable[Path]) -> tuple[list[Path], list[Path]]:
        """Return the `files` that it labels, and the listed names that match no file or several equally well.

        Among files of one name, it labels the one whose path ends most like the listed one, and then the nearest.
        """
        candidates = defaultdict(list)
        for file in files:
            candidates[_get_image_key(file)].append(file)
        matched = []
        unmatched = []
        for key, entries in self._images.items():
            for listed, _ in entries:
                ranks = {
                    file: (_count_common_parts(listed, file), len(commonpath([file, self.path])))
                    for file in candidates[key]
                }
                best_rank = max(ranks.values(), default=None)
                best = [file for file, rank in ranks.items() if rank == best_rank]
                if len(best) == 1:
                    matched += best
                else:
                    unmatched.append(listed)
        return matched, unmatched

    def _find_entry(self, image: Path) -> Mapping[str, Any]:
        entries = self._images.get(_get_image_key(image), [])
        ranks = [_count_common_parts(listed, image) for listed, _ in entries]
        if (count := ranks.count(max(ranks, default=0))) != 1:
            raise MedsegError(f"{self.path}: has {count} entries for the image {image}; give it exactly one")
        return entries[ranks.index(max(ranks))][1]

    def create_drawing(self, image: Path) -> Drawing:
        """Return the annotations of the file `image`."""
        entry = self._find_entry(image)
        shape = (int(entry["height"]), int(entry["width"]))
        polygons: dict[str, list[Rings]] = defaultdict(list)
        masks = defaultdict(list)
        for annotation in self._annotations.get(entry["id"], ()):
            name = self._categories[annotation["category_id"]]
            if not (segmentation := annotation.get("segmentation")):
                raise MedsegError(f"{self.path}: a {name} in {image} has only a bounding box; export polygons or masks")
            if isinstance(segmentation, Mapping):
                masks[name].append(_decode_rle(segmentation, shape, self.path))
            else:
                polygons[name] += [[close_ring(np.reshape(points, (-1, 2)))] for points in segmentation]
        runs = {name: compute_run_union(shape, parts) for name, parts in masks.items()}
        return Drawing(self.path, dict(polygons), shape, runs=runs)
