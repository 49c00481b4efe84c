"""0.1's writer of rows. It is apart, since it imports dowel."""

import functools

from trajkit.performance import RowWriter

_writer = RowWriter.__new__(RowWriter)
_position = {"n_rows": 0, "n_columns": 0, "checksum": 0}
_writer._from_state({"position": _position, "next_step": 0, "is_new": False})
# It was a function, which knew no position. So it must not pass for a writer to resume from.
write_row = functools.partial(_writer)
