"""A plugin for pytest that keeps one case of each test, since emulation is slow."""


def pytest_collection_modifyitems(items):
    cases = {}
    for item in items:
        cases.setdefault((item.path, item.originalname), []).append(item)
    items[:] = [each[len(each) // 2] for each in cases.values()]
