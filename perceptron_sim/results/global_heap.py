"""Detect a corrupt global heap before the HDF5 library enters an infinite loop on it.

HDF5 stores variable-length values in global heaps, which have no checksum. A result always has
one, since netCDF-4 stores the dimensions of each variable there. The library steps through a heap
by adding the size of each object, so it never gets past an object header that has been zeroed, as
after an interrupted copy. HDF5 2.0 (in h5py) and 2.2 (in netCDF4) both have this defect.

No library setting prevents it. Neither does a timeout within the process, since the loop is in C
and never returns to the interpreter. Other kinds of damage to a heap need no check here: HDF5
reports them, or the attribute `checksum` reveals them.

The structure is that of "Global Heap" in the HDF5 File Format Specification, with 8-byte lengths.
"""

import io
import os
import struct
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_HEAP_SIGNATURE = b"GCOL\x01"
# The signature with the version, and the size of the heap including this header.
_HEAP_HEADER = struct.Struct("<5s3xQ")
# The index of an object, and its size.
_OBJECT_HEADER = struct.Struct("<H6xQ")
_OBJECT_ALIGNMENT_BYTES = 8


class HeapValidatingFile(io.FileIO):
    """A file for `h5py.File` that validates each global heap when HDF5 reads it."""

    def readinto(self, buffer: "WriteableBuffer") -> int:
        """Fill `buffer`, and raise ValueError if it is the start of a corrupt global heap."""
        offset = self.tell()
        byte_count = super().readinto(buffer) or 0
        if byte_count >= _HEAP_HEADER.size:
            signature, heap_size = _HEAP_HEADER.unpack_from(buffer)
            if signature == _HEAP_SIGNATURE:
                self._validate_heap(offset, heap_size)
        return byte_count

    def _validate_heap(self, heap_offset: int, heap_size: int) -> None:
        """Step through the objects of a heap as HDF5 does, and reject a step of zero bytes."""
        offset = heap_offset + _HEAP_HEADER.size
        while offset + _OBJECT_HEADER.size <= heap_offset + heap_size:
            header = os.pread(self.fileno(), _OBJECT_HEADER.size, offset)
            object_index, object_size = _OBJECT_HEADER.unpack(header)
            if object_index:
                padding = -object_size % _OBJECT_ALIGNMENT_BYTES
                offset += _OBJECT_HEADER.size + object_size + padding
            elif object_size:  # Object 0 is the free space, whose size includes its header.
                offset += object_size
            else:
                raise ValueError(f"corrupt HDF5 global heap at byte {offset}")
