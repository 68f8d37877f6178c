"""Draws batches from loaders, datasets, readers and other iterables."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnx_qat.errors import InvalidDataError


class Source:
    """The user's data as a series of items. Each is a batch or one sample, and is read once."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._is_reader = hasattr(data, "get_next")
        self.length = None if self._is_reader else _length(data)
        """The number of items, if that is known."""
        self._is_indexed = self.length is not None and hasattr(data, "__getitem__")
        self._items = self._all_items()

    @property
    def is_shuffled(self) -> bool:
        """Whether it is a DataLoader that draws at random."""
        return "Random" in type(getattr(self._data, "sampler", None)).__name__

    def first(self) -> Any:
        """Returns the first item."""
        for item in self._items:
            return item
        raise InvalidDataError("it has no samples; an iterator that was read before is empty")

    def rest(self, wanted: int | None) -> Iterable[Any]:
        """Returns the other items, or enough to make `wanted` in all.

        Those are spread over the data if its length is known, as it may be sorted by class.
        """
        if wanted is None or (self.length is not None and self.length <= wanted):
            return self._items
        if self.length is None or self.is_shuffled:
            return itertools.islice(self._items, wanted - 1)
        if _is_plain_loader(self._data):
            return self._spread_loader(wanted - 1)
        chosen = _spread(range(self.length), wanted)[1:]
        if self._is_indexed:
            return (self._data[index] for index in chosen)
        is_chosen = set(chosen).__contains__
        return (item for index, item in enumerate(self._items, 1) if is_chosen(index))

    def _all_items(self) -> Iterator[Any]:
        if self._is_reader:
            return _read_out(self._data)
        if hasattr(self._data, "__iter__"):
            return iter(self._data)
        if self._is_indexed:
            return (self._data[index] for index in range(len(self._data)))
        raise InvalidDataError(
            f"a {type(self._data).__name__} is no data; give a path, a dict of arrays, an iterable of batches "
            "or a CalibrationDataReader"
        )

    def _spread_loader(self, batches: int) -> Iterable[Any]:
        """Returns a loader like the user's, which loads only so many batches from all over the dataset."""
        loader = self._data
        # The first batch has been read.
        unread = list(loader.sampler)[loader.batch_size :]
        return type(loader)(
            loader.dataset,
            batch_size=loader.batch_size,
            sampler=_spread(unread, batches * loader.batch_size),
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:
        return None


def _spread(indices: Sequence[Any], count: int) -> list[Any]:
    """Returns so many of the indices, at even distances from the first."""
    count = min(count, len(indices))
    return [indices[number * len(indices) // count] for number in range(count)]


def _is_plain_loader(data: Any) -> bool:
    """Whether it is PyTorch's own DataLoader, with batches of one size from a dataset with indices."""
    loading = sys.modules.get("torch.utils.data")
    if loading is None or type(data) is not loading.DataLoader:
        return False
    return data.batch_size is not None and not isinstance(data.dataset, loading.IterableDataset)


def _read_out(reader: Any) -> Iterator[Any]:
    """Yields the batches of a CalibrationDataReader, from its start if it can go back there."""
    if hasattr(reader, "rewind"):
        reader.rewind()
    # onnxruntime also takes an empty dictionary for the end.
    while (batch := reader.get_next()) is not None and not (isinstance(batch, dict) and not batch):
        yield batch
