import importlib.util

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["*.py"]
else:
    from tests.torch.places import place  # noqa: F401
