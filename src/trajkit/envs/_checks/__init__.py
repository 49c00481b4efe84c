"""Looking for signs that an env's data are wrong, during its first episodes.

`layer` puts the checks on an adapter, and nothing else depends on them. They change no data, and
must not read what is on a device.
"""
