def pytest_configure(config):
    config.addinivalue_line("markers", "outside: slow tests against outside libraries")
