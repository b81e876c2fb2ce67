"""Class probabilities on a scan's grid, kept in a temporary file so that they take no memory."""

import weakref
from math import prod
from tempfile import TemporaryFile

import numpy as np
from nibabel.orientations import apply_orientation, io_orientation
from torch import Tensor

from medseg_networks.transforms.resampling import CHUNK_VALUES, resize_slices
from medseg_networks.utils.files import translate_disk_errors

SCALE = 255  # the stored value of probability 1


class Probabilities:
    """uint8 probabilities, in which 255 stands for 1. The channels are the network's: its labels, or its regions.

    Args:
        frame_count: the number of frames.
        size: the slices, rows and columns of a frame.
        affine: their affine.
        are_exclusive: whether the channels are classes, which sum to 1, rather than regions.
    """

    def __init__(self, frame_count: int, size: tuple[int, ...], affine: np.ndarray, are_exclusive: bool) -> None:
        self._frame_count = frame_count
        self._channel_count = 0
        self._size = size
        self._affine = affine
        self._are_exclusive = are_exclusive
        self._orientation = io_orientation(np.eye(4))
        self._file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @property
    def shape(self) -> tuple[int, ...]:
        """(frames, channels, X, Y, Z)."""
        axes = np.argsort(self._orientation[:, 0])
        return self._frame_count, self._channel_count, *(self._size[axis] for axis in axes)

    def _get_offset(self, frame: int, channel: int, slice_index: int = 0) -> int:
        return (frame * self._channel_count + channel) * prod(self._size) + slice_index * prod(self._size[1:])

    def write_logits(self, frame: int, start: int, logits: Tensor) -> None:
        """Store the logits (N, channels, H, W), of any pixel size, of a frame's slices from `start` on."""
        self._channel_count = logits.shape[1]
        step = max(1, CHUNK_VALUES // (self._channel_count * prod(self._size[1:])))
        for first in range(0, len(logits), step):
            resized = resize_slices(logits[first : first + step], self._size[1:])
            probabilities = resized.softmax(1) if self._are_exclusive else resized.sigmoid()
            channels = probabilities.mul_(SCALE).round_().byte().transpose(0, 1).contiguous().cpu().numpy()
            with translate_disk_errors("the temporary directory"):
                for channel, values in enumerate(channels):
                    self._file.seek(self._get_offset(frame, channel, start + first))
                    self._file.write(values)
                self._file.flush()

    def align_to(self, affine: np.ndarray) -> None:
        """Present the voxels in the axis order of `affine`, which describes the same grid."""
        self._orientation = io_orientation(np.linalg.inv(affine) @ self._affine)

    def read_channel(self, frame: int, channel: int) -> np.ndarray:
        """Map one channel into memory.

        Args:
            frame: the frame's index, which is 0 unless the scan is a cine.
            channel: the label's value, or the region's index.

        Returns:
            A read-only uint8 view, (X, Y, Z).
        """
        if not (0 <= frame < self._frame_count and 0 <= channel < self._channel_count):
            raise IndexError(f"frame and channel must be below {self.shape[:2]}, got {frame} and {channel}")
        voxels = np.memmap(self._file, np.uint8, "r", self._get_offset(frame, channel), self._size)
        return apply_orientation(voxels, self._orientation)

    def to_array(self) -> np.ndarray:
        """Read all probabilities into memory, as (channels, X, Y, Z, frames)."""
        array = np.empty((*self.shape[1:], self._frame_count), np.uint8)
        for frame, channel in np.ndindex(self.shape[:2]):
            array[channel, ..., frame] = self.read_channel(frame, channel)
        return array
