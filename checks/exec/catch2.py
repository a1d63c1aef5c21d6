"""Runs the test cases of a Catch2 program, and prints "ok", "skip" or "FAIL" for each.

A failure can leave a CUDA context unusable, so the cases after it get a new process.
"""

import argparse
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from xml.etree import ElementTree


def names_in(program: str) -> list[str]:
    command = [program, "--list-tests", "--reporter", "xml", "--order", "decl"]
    listing = ElementTree.fromstring(subprocess.run(command, capture_output=True, check=True).stdout)
    return list(dict.fromkeys(name.text or "" for name in listing.iter("Name")))


def outcome_of(case: ElementTree.Element) -> str:
    (result,) = case.findall("OverallResult")
    if result.get("success") != "true":
        return "FAIL"
    return "ok" if result.get("skips", "0") == "0" else "skip"


def run_until_failure(program: str, names: list[str], seconds: int) -> Iterator[tuple[str, str]]:
    """Yields names and outcomes. The cases' own output goes to standard error."""
    reader, writer = os.pipe()
    spec = ",".join(re.sub(r"([^\w ])", r"\\\1", name) for name in names)
    command = [program, spec, "--abort", "--skip-benchmarks", "--order", "decl", "--durations", "yes"]
    command += ["--reporter", f"xml::out=/dev/fd/{writer}"]
    with subprocess.Popen(command, stdout=sys.stderr, pass_fds=[writer]) as process, open(reader, "rb") as report:
        os.close(writer)
        watchdog, text = threading.Timer(seconds, process.kill), ""
        watchdog.start()
        while chunk := report.read1().decode(errors="replace"):
            *cases, text = (text + chunk).split("</TestCase>")
            for case in cases:
                watchdog.cancel()
                print(xml := case[case.index("<TestCase ") :] + "</TestCase>", file=sys.stderr, flush=True)
                element = ElementTree.fromstring(xml)
                yield element.attrib["name"], outcome_of(element)
                watchdog = threading.Timer(seconds, process.kill)
                watchdog.start()
        watchdog.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--cases", default="", help="a regular expression for the names of those to run")
    parser.add_argument("--timeout", type=int, default=120, help="seconds for each case")
    args = parser.parse_args()
    names = [name for name in names_in(args.program) if re.search(args.cases, name)]
    while names:
        outcome = ""
        for name, outcome in run_until_failure(args.program, names, args.timeout):
            print(outcome, name, flush=True)
            names = [other for other in names if other != name]
        if names and outcome != "FAIL":
            print("FAIL", names.pop(0), flush=True)  # it crashed or hung


if __name__ == "__main__":
    main()
