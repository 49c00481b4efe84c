"""Numbered parquet files, as v3.0 of LeRobot's format has for rows and for episodes."""

import pathlib
from collections.abc import Callable
from typing import Generic, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
CHUNK_FILES, FILE_MB = 1000, 100

_GROUP_BYTES = 1 << 20

Part = TypeVar("Part")


class Series(Generic[Part]):
    """Small parts share a row group, since each group takes time and memory of its own."""

    def __init__(self, folder: pathlib.Path, to_table: Callable[[list[Part]], pa.Table]) -> None:
        self._folder, self._to_table = folder, to_table
        self._file: pq.ParquetWriter | None = None
        self._waiting: list[Part] = []
        self._n_files = self._waiting_bytes = 0

    def start_episode(self) -> dict[str, int]:
        """The numbers of the file that it will be in, which is a new one if the last is full."""
        if self._file is not None and self._path.stat().st_size >= FILE_MB * 2**20:
            self.flush()
            self.close()
            self._n_files += 1
        return self._place

    def add(self, part: Part, n_bytes: int) -> None:
        self._waiting.append(part)
        self._waiting_bytes += n_bytes
        if self._waiting_bytes >= _GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        table, self._waiting, self._waiting_bytes = self._to_table(self._waiting), [], 0
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = pq.ParquetWriter(
                self._path, table.schema, write_statistics=["episode_index"]
            )
        self._file.write_table(table)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    @property
    def _place(self) -> dict[str, int]:
        return dict(zip(("chunk_index", "file_index"), divmod(self._n_files, CHUNK_FILES)))

    @property
    def _path(self) -> pathlib.Path:
        return self._folder / FILE.format(**self._place)
