"""Two installs of edgefl side by side: this tree's, and the released commit's from git history."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import msgspec

from deployment import in_process

RELEASED_COMMIT = "85a571ba8bc9e920d504cb5a9bc6972875d2d7dc"
REPOSITORY = Path(__file__).resolve().parents[2]


def output_of(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Install:
    """An interpreter, and the source tree whose edgefl it runs."""

    def __init__(self, interpreter, source):
        self.source = source
        self.python = [str(interpreter), "-I"]  # ignores PYTHONPATH and the working folder
        self.edgefl = [*self.python, "-m", "edgefl"]

    def run(self, *arguments):
        return output_of(*self.edgefl, *arguments)


class CurrentInstall(Install):
    def run(self, *arguments):
        return in_process(*arguments)


CURRENT = CurrentInstall(sys.executable, REPOSITORY)


def history_has_release():
    command = ["git", "-C", REPOSITORY, "cat-file", "-e", RELEASED_COMMIT]
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def install_release(folder):
    """Needs no network: the environment borrows this one's libraries."""
    source, environment, archive = folder / "source", folder / "venv", folder / "source.tar"
    source.mkdir()
    output_of("git", "-C", REPOSITORY, "archive", "--output", archive, RELEASED_COMMIT)
    output_of("tar", "-xf", archive, "-C", source)
    venv.create(environment, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": environment}))
    pyproject = msgspec.toml.decode((source / "pyproject.toml").read_bytes())

    # Python reads no .pth file of a borrowed folder, so this tree's editable install stays out.
    packages = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    own = [str((source / package).parent) for package in packages]
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    (site / "released.pth").write_text("\n".join(own + borrowed))
    _write_metadata(site, pyproject["project"])
    return Install(environment / "bin/python", source)


def _write_metadata(site, project):
    """The first distribution of a name on the path hides the entry points of later ones."""
    folder = site / f"edgefl-{project['version']}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: edgefl\nVersion: {project['version']}\n")
    lines = []
    for group, entries in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (folder / "entry_points.txt").write_text("\n".join(lines))
