import pytest


@pytest.fixture
def register():
    """Registers classes for one test, so that no audit of one is put to another's messages."""
    added = []

    def add(registry, **classes):
        for name, cls in classes.items():
            registry.register(name)(cls)
            added.append((registry, name))

    yield add
    for registry, name in added:
        del registry._registered[name]
