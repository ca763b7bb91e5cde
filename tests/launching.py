"""Runs a script from a file, under `python` or under `shmloader run`, as a user would."""

import textwrap
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from support import script

RUN = ("-m", "shmloader", "run")
_LAUNCHER = """
signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
os.environ.update(PYTHONPATH=str(REPO), PYTHONDONTWRITEBYTECODE="1")
os.chdir(sys.argv[1])
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
"""


class Outcome(NamedTuple):
    status: int
    out: str
    files: dict  # the bytes of each file that the script has left in its folder
    err: str


def launch(folder, source, *arguments, launcher=RUN, **modules):
    """Run `source` as script.py in a new folder, beside these modules."""
    folder.mkdir(exist_ok=True)
    for name, text in (modules | {"script": source}).items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    with script(_LAUNCHER, folder, *launcher, "script.py", *arguments) as process:
        out, err = process.communicate(timeout=100)
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".py"}
    return Outcome(process.returncode, out, files, err)


def printed(folder, source, *arguments, **options):
    """The lines that a script prints. It must succeed."""
    outcome = launch(folder, source, *arguments, **options)
    assert outcome.status == 0, outcome.err
    return outcome.out.splitlines()


def same_under_run(folder, source, *arguments, **modules):
    """Check that a script prints, leaves and returns the same both ways, on our own workers."""
    with ThreadPoolExecutor(2) as pool:
        started = [
            pool.submit(launch, folder / name, source, *arguments, launcher=launcher, **modules)
            for name, launcher in (("python", ()), ("run", RUN))
        ]
    theirs, ours = (each.result() for each in started)
    assert ours.out.splitlines() == theirs.out.splitlines(), (ours.err, theirs.err)
    assert (ours.status, ours.files) == (theirs.status, theirs.files), (ours.err, theirs.err)
    assert "shmloader: " not in ours.err
    return theirs
