def pytest_configure(config):
    """The fixtures import torch. With xdist, the workers would wait for the controller to do so."""
    if hasattr(config, "workerinput") or not config.getoption("numprocesses", None):
        config.pluginmanager.import_plugin("shared_fixtures")
