import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """The cluster is gone when someone reads a failure, so what it knew goes into the report."""
    report = yield
    release = item.funcargs.get("release")
    if call.when == "call" and report.failed and release:
        report.sections.append(("the release", release.describe()))
    return report
