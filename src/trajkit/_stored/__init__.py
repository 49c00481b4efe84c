"""Opening what trajkit 0.1 and 0.2 pickled. No other package knows of those versions.

Their pickles hold each object's attributes, under the private names that the classes had then.
`finder` makes those names importable, since plain `pickle.load` asks nobody else. A public class
is today's, and a private one loads as an inert `Shell`. A public object's `__setstate__` then hands
its old attributes to `upgrade`, whose pure functions turn shells into today's state.
"""
