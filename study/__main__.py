"""Each rule without tuning, against a tuned norm limit: `python -m study <data>`."""

from study import plan, report
from study.command import Command


def main() -> None:
    command = Command("study", "runs/study")
    rows = [(w, block) for w in plan.WORKLOADS for block in plan.UNTUNED.values()]
    rows += [(w, plan.fixed(w.first_limit * k)) for w in plan.WORKLOADS for k in (0.5, 1, 2)]
    while rows:
        command.run((w, block, seed) for w, block in rows for seed in w.seeds)
        limits = [(w, command.results.next_limit(w)) for w in plan.WORKLOADS]
        rows = [(w, plan.fixed(limit)) for w, limit in limits if limit is not None]
    report.figure(command.results, command.out / "study.png")
    command.publish(report.table(command.results))


if __name__ == "__main__":
    main()
