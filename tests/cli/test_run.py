"""`shmloader run` starts a program as `python` does. None of this needs PyTorch."""

import os
import signal
import subprocess
import sys

import pytest
from support import REPO, script

pytestmark = pytest.mark.slow

RUN = ["-m", "shmloader", "run"]
PROGRAM = """
import sys
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, repr(sys.stdin.read()))
print(sys.flags, sys.stdout.write_through, sys.warnoptions)
print({"shmloader", "torch", "numpy", "PIL"} & sys.modules.keys())
def fail():
    raise ValueError("on purpose")
fail() if "fail" in sys.argv else sys.exit(7)
"""


def python(*arguments, cwd, path=(REPO,)):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
        cwd=cwd,
        input="typed",
        capture_output=True,
        text=True,
        timeout=60,
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    ("flags", "program", "status"),
    [
        ([], ["code/train.py", "--report", "-h", "-m", "--", "a b", "", "--=", "--no"], 7),
        (["-u", "-W", "ignore"], ["-m", "code_.train", "--no-exact", "--", "-m", "x"], 7),
        ([], ["code/train.py", "fail"], 1),
        ([], ["missing.py"], 2),
    ],
)
def test_a_program_sees_and_does_what_it_would_under_python(tmp_path, flags, program, status):
    for name in ("code", "code_"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.py").write_text(PROGRAM)
    expected = python(*flags, *program, cwd=tmp_path)
    assert expected[0] == status
    assert python(*flags, *RUN, "--report", "--no-exact", *program, cwd=tmp_path) == expected


def test_a_flag_that_is_joined_to_m_is_kept(tmp_path):
    (tmp_path / "a.py").write_text("import sys; print(sys.flags.optimize)")
    assert python("-Om", "shmloader", "run", "a.py", cwd=tmp_path) == (0, "1\n", "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_program_itself(tmp_path, number):
    (tmp_path / "a.py").write_text("import os, time; print(os.getpid(), flush=1); time.sleep(60)")
    start = """
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    """
    with script(start, *RUN, tmp_path / "a.py") as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        process.communicate(timeout=20)
    assert process.returncode == -number


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.runs = getattr(sys, 'runs', 0) + 1")
    (tmp_path / "a.py").write_text("import sys, sitecustomize as s; print(sys.runs, s.__file__)")
    done = python(*RUN, "a.py", cwd=tmp_path, path=[REPO, tmp_path])
    assert done == (0, f"1 {tmp_path / 'sitecustomize.py'}\n", "")


def test_a_python_without_shmloader_is_left_alone(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "torch.py").write_text("print('imported')")
    (tmp_path / "a.py").write_text(
        "import os\n"
        "os.environ['PYTHONPATH'] = os.environ['PYTHONPATH'].split(os.pathsep)[0]\n"
        "code = 'import torch; print(type(torch.__loader__).__name__)'\n"
        "os.execv('bare/bin/python', ['bare/bin/python', '-c', code])"
    )
    assert python(*RUN, "a.py", cwd=tmp_path) == (0, "imported\nSourceFileLoader\n", "")


def test_a_torch_that_shmloader_does_not_fit_is_still_imported(tmp_path):
    (tmp_path / "torch.py").write_text("")
    (tmp_path / "a.py").write_text("import torch; print('imported')")
    status, out, error = python(*RUN, "a.py", cwd=tmp_path)
    assert (status, out) == (0, "imported\n") and error.count("shmloader cannot start") == 1


@pytest.mark.parametrize(
    "command",
    [["trainer"], ["--", "trainer"], ["python", "-u", "bin/trainer"], ["bin/launch"], ["bin/bare"]],
    ids=" ".join,
)
def test_a_command_is_run_with_the_settings_that_reach_its_python(tmp_path, monkeypatch, command):
    (folder := tmp_path / "bin").mkdir()
    (tmp_path / "trainer").mkdir()  # as `yolo` may be
    source = "import os, sys; print('SHMLOADER_INSTALL' in os.environ, sys.argv[1:]); sys.exit(7)"
    (folder / "trainer").write_text(f"#!{sys.executable}\n{source}")
    (folder / "bare").write_text(source)
    (folder / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"')
    (folder / "launch").write_text('#!/bin/sh\nyes | head -n 0\nexec trainer "$@"')
    for file in folder.iterdir():
        file.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    assert python(*RUN, *command, "-h", "a b", cwd=tmp_path) == (7, "True ['-h', 'a b']\n", "")


def test_a_python_script_with_no_suffix_runs_in_our_python(tmp_path):
    (tmp_path / "train").write_text("#!/no/such/python3\nimport sys; print(sys.executable)")
    (tmp_path / "train").chmod(0o755)
    assert python(*RUN, "./train", cwd=tmp_path) == (0, f"{sys.executable}\n", "")


def test_what_cannot_work_is_refused(tmp_path):
    status, _, error = python(*RUN, "--report", cwd=tmp_path)
    assert status == 2 and "Name a script" in error
    status, _, error = python(*RUN, "no-such-trainer", cwd=tmp_path)
    assert status == 2 and "nor a command on the PATH" in error
    status, _, error = python("-E", *RUN, "a.py", cwd=REPO)
    assert status == 2 and "-E" in error
