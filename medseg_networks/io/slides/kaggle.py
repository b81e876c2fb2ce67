"""The slides of Kaggle's "HuBMAP: Hacking the Kidney", whose files do not state a usable resolution."""

from medseg_networks.io.slides.slide import Shape

# By name, rows and columns. A copy of another size is not taken for the original.
_FRESH_FROZEN = {
    "095bf7a1f": (38160, 39000),
    "1e2425f28": (26780, 32220),
    "26dc41664": (38160, 42360),
    "4ef6695ce": (39960, 50680),
    "54f2eec69": (30440, 22240),
    "57512b7f1": (33240, 43160),
    "aa05346ff": (30720, 47340),
    "afa5e8098": (36800, 43780),
    "c68fe75ea": (26840, 49780),
    "d488c759a": (46660, 29020),
    "e79de561c": (16180, 27020),
}
_IN_PARAFFIN = {
    "0486052bb": (25784, 34937),
    "2ec3f1bb9": (23990, 47723),
    "2f6ecfcdf": (31278, 25794),
    "3589adb90": (29433, 22165),
    "8242609fa": (31299, 44066),
    "aaa6a05cc": (18484, 13013),
    "b2dc8411c": (14844, 31262),
    "b9a3865fc": (31295, 40429),
    "cb2d976f4": (34940, 49548),
}
SHAPES = _FRESH_FROZEN | _IN_PARAFFIN


def get_kaggle_mpp(name: str, shape: Shape) -> float | None:
    """Return the µm per pixel of the Kaggle slide with this `name` and `shape`, or None for any other slide."""
    return None if SHAPES.get(name) != shape else 0.5 if name in _FRESH_FROZEN else 0.65
