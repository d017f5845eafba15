"""The kernels that models are made of, written from primitives, beside PyTorch and JAX.

The peers may use their own fused ops. Fanfold's figure is that of a whole call from Python.
"""

from bench import contest, model_kernels, report

PEERS = ["torch", "torch.compile", "jax"]


def main():
    every = model_kernels.workloads()
    parser = report.make_parser("models", __doc__, seconds=0.25)
    report.add_choice(parser, "--rows", [workload["name"] for workload in every])
    report.add_choice(parser, "--peers", PEERS)
    options = report.parse(parser)

    chosen = [workload for workload in every if workload["name"] in options.rows]
    versions, rows = contest.run(
        chosen, options.peers, options.seconds, options.runs, callers=["python"]
    )
    contenders = ["fanfold", "python", *options.peers]
    report.print_table(
        ["Workload (ms)", "kernel", *contenders[1:], "Peer / kernel", "Peer / python"],
        [[r["name"], *contest.milliseconds(r, contenders), *r["ratios"].values()] for r in rows],
    )
    contest.print_versions(versions)
    targets = contest.targets(rows, "python", "Calls from Python", mean=1.3, lowest=0.9)
    report.finish(options, targets, versions=versions, rows=rows)


if __name__ == "__main__":
    main()
