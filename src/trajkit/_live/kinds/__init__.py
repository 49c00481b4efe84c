"""How each kind of live thing is reduced and restored. No file imports its library until then.

A reducer gives a reduction, or None for a value that needs no help, and leaves the value as it is.
"""
