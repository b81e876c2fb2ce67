"""GeoJSON polygons in pixels of level 0, as QuPath reads and writes them."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from shapely import Polygon, to_geojson

from medseg_networks.io.annotations.drawing import Drawing, Rings, close_ring
from medseg_networks.io.annotations.names import IGNORE_NAME
from medseg_networks.io.raster import PALETTE
from medseg_networks.io.slides.slide import Slide

METADATA_KEY = "medseg_networks"
TYPES_WITHOUT_AREA = ("Point", "MultiPoint", "LineString", "MultiLineString")
QUPATH_REGION_CLASS = "region*"
ANNOTATION = "annotation"
DETECTION = "detection"


def get_rings(polygon: Polygon) -> Rings:
    """Return the exterior and the holes of `polygon`."""
    return [np.asarray(ring.coords) for ring in (polygon.exterior, *polygon.interiors)]


def serialize_geojson(outlines: Sequence[Sequence[Polygon]], labels: Sequence[str], slide: Slide) -> str:
    """Return an annotation for each polygon of the labels from 1 on. `METADATA_KEY` holds the slide's size."""
    assert slide.mpp
    features = []
    for label, polygons in enumerate(outlines, 1):
        for number, polygon in enumerate(polygons, 1):
            properties = {
                "objectType": ANNOTATION,
                "name": str(number),
                "classification": {"name": labels[label], "color": PALETTE[label].tolist()},
                "measurements": {"Area µm^2": round(polygon.area * slide.mpp[0] * slide.mpp[1], 1)},
            }
            features.append(
                f'{{"type":"Feature","geometry":{to_geojson(polygon)},"properties":{json.dumps(properties)}}}'
            )
    metadata = json.dumps({"width": slide.shape[1], "height": slide.shape[0], "labels": list(labels)})
    return f'{{"{METADATA_KEY}":{metadata},"type":"FeatureCollection","features":[{",".join(features)}]}}'


def is_generated_geojson(path: Path) -> bool:
    """Return whether this package wrote the file. QuPath drops `METADATA_KEY`, so a corrected file is the user's."""
    with path.open("rb") as file:
        return file.read(len(METADATA_KEY) + 3) == f'{{"{METADATA_KEY}"'.encode()


class _Geometry(NamedTuple):
    """One geometry. `object_type` is `ANNOTATION`, `DETECTION`, or else why it can never be a label."""

    class_name: str
    object_type: str
    rings: Rings


def _classify_feature(feature: Any) -> tuple[str, str]:
    """Return the class and the object type of a feature. QuPath before 0.3 states the type in "id"."""
    properties = feature.get("properties") or {}
    classification = properties.get("classification") or ""
    if not isinstance(classification, str):
        classification = classification.get("name") or ": ".join(classification.get("names", ()))
    stated_type = str(properties.get("objectType") or properties.get("object_type") or feature.get("id")).casefold()
    if classification.casefold() == QUPATH_REGION_CLASS or stated_type in ("tmacore", "tma_core", "pathtmacoreobject"):
        return classification, "Region* or TMA core"
    if stated_type.removeprefix("path").removesuffix("object") in (DETECTION, "cell", "tile"):
        return classification, DETECTION
    return classification, ANNOTATION


def _iter_geometries(item: Any, class_name: str = "", object_type: str = ANNOTATION) -> Iterator[_Geometry]:
    if isinstance(item, list):
        for part in item:
            yield from _iter_geometries(part, class_name, object_type)
    elif item["type"] == "Feature":
        yield from _iter_geometries(item["geometry"] or [], *_classify_feature(item))
    elif item["type"] in ("FeatureCollection", "GeometryCollection"):
        members = item["features" if item["type"] == "FeatureCollection" else "geometries"]
        yield from _iter_geometries(members, class_name, object_type)
    elif item["type"] in ("Polygon", "MultiPolygon"):
        for polygon in filter(None, [item["coordinates"]] if item["type"] == "Polygon" else item["coordinates"]):
            yield _Geometry(class_name, object_type, [close_ring(ring) for ring in polygon])
    elif item["type"] in TYPES_WITHOUT_AREA:
        yield _Geometry(class_name, "point or line", [])
    else:
        raise ValueError(f"the type {item['type']} is unknown")


def _get_group(geometry: _Geometry) -> str:
    """In QuPath, a class whose name ends in * is excluded from analysis."""
    if geometry.object_type not in (ANNOTATION, DETECTION):
        return geometry.object_type
    if geometry.class_name.endswith("*"):
        return IGNORE_NAME
    return geometry.object_type if geometry.class_name else f"unclassified {geometry.object_type}"


def parse_geojson(path: Path, content: Any) -> Drawing:
    """Convert a collection, a feature, a geometry, or a list of those as older QuPath and Kaggle have.

    The labels are the first kind of polygon that the file has: classified annotations, classified detections,
    unclassified annotations, unclassified detections.
    """
    geometries = list(_iter_geometries(content))
    counts = Counter(map(_get_group, geometries))
    ranking = (ANNOTATION, DETECTION, f"unclassified {ANNOTATION}", f"unclassified {DETECTION}")
    selected = next((group for group in ranking if counts[group]), None)
    if not selected and counts.keys() - {IGNORE_NAME} == {"point or line"}:
        raise ValueError("points and lines enclose nothing")
    polygons: dict[str, list[Rings]] = defaultdict(list)
    for geometry in geometries:
        if (group := _get_group(geometry)) in (selected, IGNORE_NAME):
            polygons[IGNORE_NAME if group == IGNORE_NAME else geometry.class_name].append(geometry.rings)
    ignored = sorted({geometry.class_name for geometry in geometries if _get_group(geometry) == IGNORE_NAME})
    notes = [f"{name} is no class, and its pixels count in neither the loss nor the scores" for name in ignored]
    notes += [f"its {group} objects are not used" for group in counts if group not in (selected, IGNORE_NAME)]
    metadata = (content.get(METADATA_KEY) if isinstance(content, dict) else None) or {}
    shape = (metadata["height"], metadata["width"]) if metadata else None
    return Drawing(path, dict(polygons), shape, metadata.get("labels", ()), notes=notes, is_class_optional=True)
