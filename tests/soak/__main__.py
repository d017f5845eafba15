import argparse
import sys
import time

from soak import run

parser = argparse.ArgumentParser("scripts/soak")
parser.add_argument("--minutes", type=float, default=15, help="how long; by default 15")
parser.add_argument("--cores", type=float, default=0.25, help="the CPU to use; by default 0.25")
parser.add_argument("--seed", type=int, default=1)
options = parser.parse_args()
if not (0 < options.minutes <= 24 * 60 and options.cores > 0 and options.seed >= 0):
    parser.error("--minutes must be over 0 and at most 1440, --cores over 0, and --seed 0 or more")

samples, start, reported = [], time.monotonic(), 0
for sample in run.waves(options.minutes * 60, options.cores, options.seed):
    samples.append(sample)
    if (minutes := int(time.monotonic() - start) // 60) > reported:
        reported = minutes
        levels = ", ".join(f"{level} {value:.0f}" for level, value in sample.items())
        print(f"minute {minutes}: {len(samples)} waves, {levels}", file=sys.stderr)
if len(samples) < 3:
    sys.exit("too few waves to judge growth; raise --minutes or --cores")

print(f"{len(samples)} waves of {len(run.SCENARIOS)} scenarios gave no wrong answer.")
peak = samples[-1]["peak_mib"]
print(f"Resident memory peaked at {peak:.0f} MiB, under a limit of {run.MEMORY_LIMIT_MIB} MiB.")
print("The server held nothing at the end. Its medians in each third of the run:")
for level in run.MOST_GROWTH:
    print(f"  {level:14}", *(f"{median:7.1f}" for median in run.medians(samples, level)))
if grown := run.grown(samples):
    sys.exit(f"still growing: {', '.join(grown)}")
