import os

import pytest

from upgrade.installs import RELEASED_COMMIT, history_has_release, install_release


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The released commit, installed. A shallow clone fails in CI, and skips elsewhere."""
    if not history_has_release():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"git history lacks the released commit {RELEASED_COMMIT}; run git fetch --unshallow")
    return install_release(tmp_path_factory.mktemp("released").resolve())
