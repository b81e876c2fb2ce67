"""The units of length that file headers state."""

MICROMETRES_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-3),
    **dict.fromkeys(("µm", "μm", "um", "\\u00b5m", "micron", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 1e4),
    **dict.fromkeys(("in", "inch"), 25400.0),
    **dict.fromkeys(("m", "meter", "metre"), 1e6),
}


def get_micrometres(unit: str) -> float | None:
    """Return the µm in `unit`, such as "cm" or "Microns", or None if it is no known unit of length."""
    name = unit.strip().lower()
    return MICROMETRES_PER_UNIT.get(name.removesuffix("s") if len(name) > 3 else name)
