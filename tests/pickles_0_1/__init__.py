"""The files in tests/stored/ name these modules as the user's code, so they stay here."""
