"""Runs Netlib's BLAS test programs through `jblas.Handle`, and exits non-zero if any test fails.

Usage: python tools/netlib/run.py [--backend xla] [xblat3d ...]

It needs Debian's `libblas-test`, a C compiler and a Python with a shared library. The programs
load a generated `libblas.so.3` that hands each call to `driver.py`.
"""

import argparse
import concurrent.futures
import os
import pathlib
import re
import subprocess
import sys
import sysconfig
import tempfile
import time

HERE = pathlib.Path(__file__).resolve().parent
PROGRAMS = pathlib.Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "", "blas")
# How many routines each program tests.
ROUTINES = {
    f"xblat{level}{letter}": counts[letter in "cz"]
    for level, counts in {1: (13, 10), 2: (16, 17), 3: (6, 9)}.items()
    for letter in "sdcz"
}
_MOST_ARGUMENTS = 13

_SHIM = """\
#include <Python.h>
#include <complex.h>

static void (*callback)(const char *, void **, void *);
void set_callback(void *function) { callback = function; }

static void call(const char *name, void **arguments, void *result) {
  if (!callback) {
    PyConfig config;
    PyConfig_InitPythonConfig(&config);
    PyConfig_SetBytesString(&config, &config.executable, getenv("NETLIB_PYTHON"));
    Py_InitializeFromConfig(&config);
    if (PyRun_SimpleString("import driver")) _exit(3);
  }
  callback(name, arguments, result);
}
"""


def _c_function(name: str) -> str:
    real = "double" if name[0] in "dz" else "float"
    is_number = re.search("dot|nrm2|asum", name)
    result = "int" if not is_number else f"{real} complex" if name[0] in "cz" else real
    names = [f"a{i}" for i in range(_MOST_ARGUMENTS)]
    return (
        f"{result} {name}_({', '.join(f'void *{x}' for x in names)}) {{ {result} result = 0; "
        f'call("{name}", (void *[]){{{", ".join(names)}}}, &result); return result; }}\n'
    )


def build_shim(folder: pathlib.Path) -> None:
    symbols = subprocess.check_output(["nm", "-uD", *(PROGRAMS / x for x in ROUTINES)], text=True)
    names = sorted({*re.findall(r"U ([sdczi]\w+)_$", symbols, re.MULTILINE)})
    source = _SHIM + "".join(map(_c_function, names))
    # Netlib's library has this too, to compare letters.
    source += "int lsame_(char *a, char *b) { return toupper(*a) == toupper(*b); }\n"
    libraries, version = map(sysconfig.get_config_var, ("LIBDIR", "LDVERSION"))
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", f"-I{sysconfig.get_path('include')}"]
    command += [f"-L{libraries}", f"-lpython{version}", f"-Wl,-rpath,{libraries}"]
    subprocess.run([*command, "-o", folder / "libblas.so.3"], input=source, text=True, check=True)


def run(program: str, folder: pathlib.Path, backend: str) -> bool:
    """The programs exit 0 whatever they find, so this counts the passes in their reports."""
    level, letter, start = int(program[-2]), program[-1], time.monotonic()
    settings = (PROGRAMS / f"{letter}blat{level}.in").read_text() if level > 1 else ""
    search_path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"NETLIB_PYTHON": sys.executable, "JBLAS_BACKEND": backend}
    environment |= {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": search_path}
    options = {"cwd": folder, "env": environment, "input": settings, "capture_output": True}
    done = subprocess.run([PROGRAMS / program], text=True, check=False, **options)
    report_file = folder / f"{letter}blat{level}.out"
    report = done.stdout + (report_file.read_text() if report_file.exists() else "")
    marks = ["PASSED THE COMPUTATIONAL TESTS", "PASSED THE TESTS OF ERROR-EXITS"]
    counts = [report.count(mark) for mark in (marks if level > 1 else ["----- PASS -----"])]
    passed = done.returncode == 0 and set(counts) == {ROUTINES[program]}
    passed = passed and not re.search("FAIL|FATAL|SUSPECT", report)
    seconds = time.monotonic() - start
    print(f"{program}: {min(counts)} of {ROUTINES[program]} routines passed in {seconds:.0f} s")
    if not passed:
        print(report, done.stderr, sep="\n")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("programs", nargs="*", default=list(ROUTINES), help="by default, all")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    if unknown := {*arguments.programs} - {*ROUTINES}:
        parser.error(f"{', '.join(unknown)} is not among {', '.join(ROUTINES)}")
    if not (PROGRAMS / "xblat3d").exists():
        parser.error(f"the programs are not in {PROGRAMS}; install Debian's libblas-test")
    with tempfile.TemporaryDirectory() as name:
        build_shim(folder := pathlib.Path(name))
        with concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
            results = [*pool.map(lambda x: run(x, folder, arguments.backend), arguments.programs)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
