def pytest_configure(config):
    config.addinivalue_line("markers", "brax: needs Brax, which has an environment of its own")
    config.addinivalue_line("markers", "outside: slow tests against outside libraries")
