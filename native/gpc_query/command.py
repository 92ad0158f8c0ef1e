"""count the TPCs of each group of SMs that can share a cluster"""

from argparse import Namespace

from tribench_hooks.native import Output, Point, Run


def points(options: Namespace) -> list[Point]:
    return [Point("layout", "clusters", unit="groups")]


def report(run: Run) -> Output:
    return Output("".join(f"{finding.result.figures['tpcs']}\n" for finding in run.passed))
